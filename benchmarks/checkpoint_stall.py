"""Measure how long a checkpoint holds the loop up, and how many steps a stop loses.

    python benchmarks/checkpoint_stall.py [--megabytes 500] [--device cuda] [--folder DIR]

The folder should be on the disk that checkpoints would use. Exits 1 if a target is missed.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "agent"))

from gpuledger_torch import CheckpointManager

STALL_TARGET = 1 / 5
LAYERS = 32
BYTES_PER_WEIGHT = 12  # itself, and Adam's two moments


def make_state(megabytes: float, device: str) -> tuple[nn.Module, torch.optim.Optimizer]:
    width = round((megabytes * 1e6 / BYTES_PER_WEIGHT / LAYERS) ** 0.5)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS))).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    train_step(model, optimizer)
    return model, optimizer


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    weight = next(model.parameters())
    optimizer.zero_grad()
    loss = model(torch.randn_like(weight[:1])).sum()
    loss.backward()
    optimizer.step()
    loss.item()  # so that no work is left queued on a GPU


def spread(seconds: list[float]) -> str:
    low, median, high = (1000 * pick(seconds) for pick in (min, statistics.median, max))
    return f"median {median:.0f} ms ({low:.0f} to {high:.0f})"


def measure_stall(folder: Path, megabytes: float, device: str, rounds: int) -> float:
    """The two ways take turns, and each write ends before the next begins."""
    model, optimizer = make_state(megabytes, device)
    plain, stalls, durable = [], [], []
    with CheckpointManager(folder / "managed", save_every_n_steps=1) as checkpoints:
        for step in range(1, rounds + 1):
            train_step(model, optimizer)
            began = time.perf_counter()
            with (folder / "plain.pt").open("wb") as file:
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
                file.flush()
                os.fsync(file.fileno())
                size = file.tell()
            plain.append(time.perf_counter() - began)
            (folder / "plain.pt").unlink()

            began = time.perf_counter()
            checkpoints.save(model, optimizer, step)
            stalls.append(time.perf_counter() - began)
            checkpoints.wait()
            durable.append(time.perf_counter() - began)

    ratio = statistics.median(stalls) / statistics.median(plain)
    print(f"{size / 1e6:.0f} MB on {device}, {rounds} saves")
    print(f"torch.save and fsync: {spread(plain)}")
    print(f"CheckpointManager:    {spread(stalls)}; the first took {1000 * stalls[0]:.0f} ms")
    print(f"  durable and pruned: {spread(durable)}")
    print(f"stall: {ratio:.1%} of torch.save's (target: at most {STALL_TARGET:.0%})")
    return ratio


def train_until_stopped(job: Path, device: str, completed: Synchronized) -> None:
    os.environ["GPULEDGER_JOB_DIR"] = str(job)
    model, optimizer = make_state(20, device)
    checkpoints = CheckpointManager(job / "checkpoints", save_every_n_steps=20)
    for step in itertools.count(checkpoints.load_latest(model, optimizer) + 1):
        train_step(model, optimizer)
        completed.value = step
        checkpoints.save(model, optimizer, step)


def steps_lost(job: Path, device: str, by_signal: bool) -> int:
    """Stop a real process at a random moment, and see which step a new one would resume from."""
    context = multiprocessing.get_context("spawn")
    completed = context.Value("q", 0, lock=False)
    process = context.Process(target=train_until_stopped, args=(job, device, completed))
    process.start()
    while not completed.value and process.is_alive():
        time.sleep(0.01)
    time.sleep(random.uniform(0, 2))
    if by_signal:
        process.terminate()
    else:
        (job / "draft").write_text("stop 1")
        (job / "draft").replace(job / "request")
    process.join()
    if process.exitcode != (143 if by_signal else 75):
        sys.exit(f"The job ended with status {process.exitcode}")
    with CheckpointManager(job / "checkpoints") as checkpoints:
        return completed.value - checkpoints.load_latest(*make_state(20, device))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=500)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--stops", type=int, default=10)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        ratio = measure_stall(Path(folder), arguments.megabytes, arguments.device, arguments.rounds)
        lost = [
            steps_lost(Path(tempfile.mkdtemp(dir=folder)), arguments.device, number % 2 == 1)
            for number in range(arguments.stops)
        ]
    print(f"steps lost, by the agent's request and SIGTERM in turn: {lost} (target: 0)")
    return int(ratio > STALL_TARGET or any(lost))


if __name__ == "__main__":
    sys.exit(main())
