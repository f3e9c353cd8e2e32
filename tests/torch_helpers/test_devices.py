"""What differs between a CPU and a GPU. These run on a GPU too where there is one."""

import pytest
import torch
from torch import nn

from gpuledger_torch import CheckpointManager, Stepper

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def train(place, device, precision, last, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.3), nn.Linear(32, 8)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05)
    stepper = Stepper(model, optimizer, precision=precision, max_grad_norm=1)
    with CheckpointManager(place, 7, extras={"stepper": stepper}) as manager:
        for step in range(manager.load_latest(model, optimizer) + 1, last + 1):
            group = torch.randn(6, 8, device=device).split(4)
            loss = stepper.step(group, lambda batch: (model(batch) - batch).square().sum())
            manager.save(model, optimizer, step, {"loss": loss})
    return model.state_dict(), stepper.state_dict()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_resumed_run_is_bit_identical_in_every_precision(tmp_path, device, precision):
    straight = train(tmp_path / "straight", device, precision, 20)
    train(tmp_path / "resumed", device, precision, 9)

    resumed = train(tmp_path / "resumed", device, precision, 20, seed=1)

    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_checkpoint_holds_the_work_queued_before_it_and_none_after(tmp_path, device):
    model = nn.Conv2d(256, 256, 3, device=device).to(memory_format=torch.channels_last)
    model.requires_grad_(False).weight.zero_()
    with CheckpointManager(tmp_path, 1) as manager:
        for step in (1, 2):
            for _ in range(100):
                model.weight += 1
            manager.save(model, None, step)
        model.weight.zero_()

        on_cpu = nn.Conv2d(256, 256, 3)
        manager.load_latest(on_cpu)

    assert on_cpu.weight.unique().tolist() == [200]
