"""Measure what `CheckpointManager.save` adds to a 10 ms step on which no checkpoint is due.

    python benchmarks/reporting_cost.py [--steps 3000] [--device cuda]
    torchrun --nproc-per-node 2 benchmarks/reporting_cost.py

The call itself is timed, because a whole step varies by more than it costs. The CPU time of the
thread that writes the events is added. Exits 1 if the target is missed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "agent"))

from gpuledger_torch import CheckpointManager

STEP_SECONDS, TARGET = 0.010, 0.01


def work(model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
    """Real arithmetic, which leaves the caches as cold as a training step does."""
    deadline = time.perf_counter() + STEP_SECONDS
    loss = model(batch).mean()
    while time.perf_counter() < deadline:
        loss = model(batch).mean()
    if dist.is_initialized():
        dist.barrier()  # where DDP would line the ranks up
    return loss


def other_threads_seconds() -> float:
    return time.process_time() - time.thread_time()


def measure(job: Path, steps: int, device: str) -> float:
    os.environ["GPULEDGER_JOB_DIR"] = str(job)
    (job / "request").write_text("save 1")  # once there has been a request, every step reads it
    model, batch = nn.Linear(1024, 1024, device=device), torch.randn(4, 1024, device=device)
    optimizer = torch.optim.AdamW(model.parameters())
    costs = []
    with CheckpointManager(job / "checkpoints", save_every_n_steps=steps + 2) as checkpoints:
        checkpoints.load_latest(model, optimizer)
        checkpoints.save(model, optimizer, 1)
        checkpoints.wait()
        background = -other_threads_seconds()
        for step in range(2, steps + 2):
            loss = work(model, batch)
            began = time.perf_counter()
            checkpoints.save(model, optimizer, step, {"loss": loss, "rate": 3e-4, "epoch": 1})
            costs.append(time.perf_counter() - began)
        background += other_threads_seconds()

    # Gloo's threads also carry the barrier, and the call already waits for their part in it.
    background = 0 if dist.is_initialized() else background / steps
    mean, median = statistics.mean(costs), statistics.median(costs)
    share = (mean + background) / STEP_SECONDS
    if os.environ.get("RANK", "0") == "0":
        events = (job / "events.jsonl").read_text().count('"kind": "step"')
        print(f"{steps} steps on {os.environ.get('WORLD_SIZE', 1)} x {device}, {events} reported")
        print(f"each call: mean {mean * 1e6:.0f} us, median {median * 1e6:.0f} us")
        print(f"other threads: {background * 1e6:.1f} us a step")
        print(f"cost: {share:.2%} of a 10 ms step (target: under {TARGET:.0%})")
    return share


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if "WORLD_SIZE" in os.environ:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as job:
        share = measure(Path(job), arguments.steps, arguments.device)
    if dist.is_initialized():
        dist.destroy_process_group()
    return int(share >= TARGET)


if __name__ == "__main__":
    sys.exit(main())
