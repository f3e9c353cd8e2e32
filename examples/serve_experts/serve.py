"""Answer questions about a passage over HTTP, with several small pretrained models.

    pip install -r requirements.txt ../../agent
    python serve.py
    curl localhost:8080/answer -d '{"question": "Who came?", "context": "Ada came at noon."}'

Asked to stop, it refuses new questions, answers those that it has accepted, and exits.
"""

from __future__ import annotations

import argparse
import logging
import sys
import threading

import torch
import transformers
from panel import Panel
from reader import Reader
from web import Backlog, Server

from gpuledger_torch import ExpertPool, OverBudgetError, Plan, QueueReporter, StopListener

log = logging.getLogger("serve")

MODELS = ["google-t5/t5-small", "google/flan-t5-small", "google/flan-t5-base"]
BATCHES_PER_ROUND = 4  # so that a long queue loads each expert less often
GATHER_SECONDS = 0.05


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="anyone who can reach it may ask")
    add("--port", type=int, default=8080, help="0 takes a free one")
    add("--models", nargs="+", default=MODELS, help="hub names or folders, the weakest first")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="for the models")
    add("--max-loaded", type=int, default=4, help="models in memory at once")
    add("--models-mib", type=float, default=2048, help="memory for the models' weights")
    add("--idle-seconds", type=float, default=300, help="until an unused model is evicted")
    add("--batch-mib", type=float, default=2048, help="memory for work on a batch")
    add("--batch-seconds", type=float, default=20, help="for all the experts' work on a batch")
    add("--max-queue", type=int, default=128, help="requests beyond this get status 503")
    args = parser.parse_args()
    if args.max_queue < 1:
        parser.error("--max-queue must be at least 1")
    return args


def assemble(args: argparse.Namespace) -> Panel:
    plan = Plan.read()
    pool = ExpertPool(
        lambda name: Reader(name, args.device),
        max_experts=args.max_loaded,
        memory_mib=args.models_mib,
        idle_seconds=args.idle_seconds,
    )
    panel = Panel(args.models, pool, plan, mib=args.batch_mib, seconds=args.batch_seconds)
    for name in args.models:  # so that no request waits for a download, or finds a wrong name
        with pool.use(name):
            pass
    log.info(
        "Mode %s. Experts: up to %d. Batch size: %d. Beams: %d.",
        *(plan.inference_mode, panel.most_experts, panel.batches.size, panel.beams),
    )
    return panel


def serve(panel: Panel, backlog: Backlog) -> None:
    gather_seconds = GATHER_SECONDS if panel.plan.batch_requests else 0
    while backlog.is_open or backlog.depth():
        most = panel.batches.size * BATCHES_PER_ROUND
        if requests := backlog.take(most, gather_seconds=gather_seconds):
            answers = panel.ask([question for question, _ in requests])
            for question, reply in requests:
                backlog.answer(reply, answers[question])


def main() -> None:
    args = parse_arguments()
    logging.basicConfig(format="%(message)s")
    for name in ("serve", "gpuledger_torch"):
        logging.getLogger(name).setLevel(logging.INFO)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    backlog, stop = Backlog(args.max_queue), StopListener()
    try:
        panel = assemble(args)
        server = Server(args.host, args.port, backlog, lambda: stop.requested)
    except (OSError, OverflowError, ValueError, OverBudgetError) as error:
        sys.exit(f"Cannot start: {error}")

    with stop, panel.pool, server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        log.info("Serving on http://%s:%d", *server.server_address)
        try:
            with QueueReporter(backlog.depth):
                serve(panel, backlog)
        finally:
            backlog.abandon()
            server.shutdown()


if __name__ == "__main__":
    main()
