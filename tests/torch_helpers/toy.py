"""A small training job with dropout, shuffling and a schedule, and ways to look at what it left."""

import hashlib
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn

from gpuledger_torch import CheckpointManager

SAMPLES, BATCH = 24, 4


class Shuffled:
    def __init__(self):
        self.left = []

    def take(self):
        self.left = self.left or torch.randperm(SAMPLES).tolist()
        batch, self.left = self.left[:BATCH], self.left[BATCH:]
        return batch

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class Toy:
    def __init__(self, place=None, *, seed=0, wrap=lambda model: model, every=1, **options):
        torch.set_num_threads(1)  # the number of threads changes the rounding
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        self.data = torch.randn(SAMPLES, 8, generator=torch.Generator().manual_seed(0))
        layers = [nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Dropout(0.3), nn.Linear(33, 8)]
        self.bare = nn.Sequential(*layers)
        self.model = wrap(self.bare)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [5, 10], 0.5)
        self.batches, self.seen = Shuffled(), []
        extras = {"scheduler": self.scheduler, "batches": self.batches} | options.pop("extras", {})
        self.manager = CheckpointManager(place, every, extras=extras, **options)
        self.step = 0

    def resume(self):
        self.step = self.manager.load_latest(self.model, self.optimizer)
        return self.step

    def learn(self):
        self.seen.append(self.batches.take())
        batch = self.data[self.seen[-1]]
        loss = (self.model(batch * random.random() + np.random.normal()) - batch).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()
        self.step += 1
        return loss

    def save(self, step, metrics=None, **options):
        return self.manager.save(self.model, self.optimizer, step, metrics, **options)

    def train_to(self, last):
        while self.step < last:
            loss = self.learn()
            self.save(self.step, {"loss": loss})
        self.manager.wait()
        return self

    def save_steps(self, *steps):
        for step in steps:
            self.save(step)
        self.manager.wait()
        return self

    def weights(self):
        values = b"".join(value.detach().numpy().tobytes() for value in self.bare.parameters())
        return hashlib.sha256(values).hexdigest()


def stored(place):
    """The steps in a folder, oldest first."""
    return [int(path.stem.rpartition("-")[2]) for path in sorted(Path(place).glob("*/*.pt"))]


def file_of(place, step):
    return max(Path(place).glob(f"*/*-step-{step}.pt"))


def flip_byte(path, position=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if position is None else position] ^= 1
    path.write_bytes(data)
