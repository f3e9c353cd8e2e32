"""Measure how long a recommendation takes, through the API of a demo on loopback.

    python benchmarks/recommendation_latency.py [--gpus 100]

Exits 1 if the 95th percentile of any question passes 200 ms.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "agent")]

from tests.support.server import Api, Server, eventually  # noqa: E402

TARGET_MS, ROUNDS = 200, 40
QUESTIONS = {
    "LoRA on 8B": {"model": "Llama-3.1-8B", "task": "lora"},
    "training 1B, by a deadline": {"model": "1B", "task": "training", "deadline_hours": 6},
    "serving 14 GB": {"model_size_gb": 14, "task": "inference"},
    "405B, where nothing fits": {"model": "Llama-3.1-405B", "task": "full", "micro_batch": 8},
}


def milliseconds(api: Api, question: dict) -> float:
    began = time.perf_counter()
    api.post("recommendations/", **question)
    return 1000 * (time.perf_counter() - began)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gpus", default="100")
    gpus, slowest = parser.parse_args().gpus, 0.0
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        server.serve("demo", "--gpus", gpus)
        in_the_demo = {"GPULEDGER_HOME": str(server.home / "demo")}
        made = server.run("create_token", "admin", "--role", "admin", env=in_the_demo)
        api = Api(server.url, made.stdout.strip())
        eventually(
            lambda: not api.post("recommendations/", **QUESTIONS["LoRA on 8B"])["refreshing"]
        )
        for name, question in QUESTIONS.items():
            times = [milliseconds(api, question) for _ in range(ROUNDS)]
            slowest = max(slowest, high := statistics.quantiles(times, n=20)[-1])
            print(
                f"{name}: median {statistics.median(times):.0f} ms, 95th percentile {high:.0f} ms"
            )
    return int(slowest > TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
