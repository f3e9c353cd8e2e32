"""Mixed precision, accumulation and clipping."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parameters_to_vector

from gpuledger_torch import CheckpointManager, Stepper


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def stepper_for(model, **options):
    return Stepper(model, torch.optim.SGD(model.parameters(), lr=1), **options)


def weights(model):
    return parameters_to_vector(model.parameters()).detach()


def plain_step(model, batch):
    model.zero_grad()
    loss = model(batch).square().mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return loss.detach()


def test_accumulation_equals_the_large_batch_with_a_short_last_group_and_batch(model):
    data, large = torch.randn(17, 4), copy.deepcopy(model)
    stepper = stepper_for(model, accumulate=3)

    losses = [
        stepper.step(group, lambda batch: model(batch["x"]).square().mean())
        for group in stepper.groups({"name": "a", "x": rows} for rows in data.split(4))
    ]

    torch.testing.assert_close(losses, [plain_step(large, rows) for rows in data.split(12)])
    torch.testing.assert_close(weights(model), weights(large))


def test_batches_can_be_weighed_by_their_tokens_even_if_one_has_none(model):
    data, large = torch.randn(3, 4, 4), copy.deepcopy(model)

    stepper_for(model).step(
        list(zip(data, [1, 4, 0], strict=True)),
        lambda batch: model(batch[0][: batch[1]]).square().mean(),
        weight=lambda batch: batch[1],
    )

    plain_step(large, torch.cat([data[0, :1], data[1]]))
    torch.testing.assert_close(weights(model), weights(large))


def test_groups_do_not_read_ahead_so_a_saved_data_position_is_right(model):
    batches = iter(range(5))

    assert next(stepper_for(model, accumulate=2).groups(batches)) == [0, 1]
    assert next(batches) == 2


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("auto", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)],
)
def test_it_computes_in_the_precision_and_clips_the_true_gradient(model, precision, dtype):
    data, exact, before, seen = torch.randn(8, 4), copy.deepcopy(model), weights(model), set()
    stepper = stepper_for(model, precision=precision, max_grad_norm=0.01)

    def compute_loss(batch):
        seen.add((output := model(batch)).dtype)
        return output.float().square().mean()

    stepper.step(data.split(4), compute_loss)

    plain_step(exact, data)
    assert seen == {dtype}
    torch.testing.assert_close(stepper.grad_norm, weights(exact).dist(before), rtol=0.03, atol=0)
    assert weights(model).dist(before).item() == pytest.approx(0.01, rel=0.01)


def test_an_fp16_overflow_skips_the_step_and_the_lower_scale_is_checkpointed(model, place):
    before, stepper = weights(model), stepper_for(model, precision="fp16")
    stepper.step([torch.randn(8, 4)], lambda batch: model(batch).float().sum() * 1e6)
    assert torch.equal(weights(model), before)
    with CheckpointManager(place, 1, extras={"stepper": stepper}) as manager:
        manager.save(model, None, 1)

    resumed = stepper_for(model, precision="fp16")
    with CheckpointManager(place, extras={"stepper": resumed}) as manager:
        manager.load_latest(model)

    assert resumed.state_dict()["scaler"]["scale"] == 2**15


def test_a_run_can_move_between_gpus_with_and_without_bf16(model):
    scaled, unscaled = stepper_for(model, precision="fp16"), stepper_for(model, precision="bf16")

    scaled.load_state_dict(unscaled.state_dict())
    unscaled.load_state_dict(scaled.state_dict())

    assert scaled.state_dict()["scaler"]["scale"] == 2**16
    assert unscaled.state_dict()["scaler"] == {}


@pytest.mark.parametrize(
    ("options", "group", "message"),
    [
        ({"precision": "half"}, [], "precision must be"),
        ({"accumulate": 0}, [], "accumulate must be at least 1"),
        ({"max_grad_norm": 0}, [], "max_grad_norm must be above 0"),
        ({}, torch.ones(2, 4), "takes a list"),
        ({}, ["some", "text"], "pass weight="),
        ({}, [torch.ones(0), torch.ones(0)], "not all 0"),
    ],
)
def test_bad_arguments_are_named(model, options, group, message):
    with pytest.raises(ValueError, match=message):
        stepper_for(model, **options).step(group, model)
