"""Several Gloo ranks, each a process."""

import os
import signal

import pytest

from gpuledger_torch import CheckpointError
from tests.torch_helpers.processes import ROOT
from tests.torch_helpers.toy import stored

EXAMPLE = ROOT / "examples/tiny_transformer/train.py"


def finish(ranks, status=0):
    """Rank 0's last line, if it printed any."""
    assert [rank.wait() for rank in ranks] == [status] * len(ranks), [r.output for r in ranks]
    return ranks[0].output.rstrip().rpartition("\n")[2]


@pytest.mark.parametrize("count", [2, 3])
def test_plain_ddp_stopped_twice_through_one_rank_ends_bit_identical(
    start_ranks, place, agent, tmp_path, count
):
    straight = finish(start_ranks(count, "train_without_checkpoints", 12))
    # The last rank is on another node, with an agent of its own and no shared disk.
    node = {"GPULEDGER_CHECKPOINTS": tmp_path / "unshared"}

    agent.request("stop 1")
    finish(start_ranks(count, "train", 12, 100, last=node | {"GPULEDGER_JOB_DIR": agent.path}), 75)
    assert agent.events() == []

    ranks = start_ranks(count, "train", 12, 100, 5, last=node)
    ranks[-1].wait_to_print("paused")
    os.kill(ranks[-1].pid, signal.SIGTERM)
    (tmp_path / "go").touch()
    finish(ranks, 143)

    assert stored(place) == [1, 5]
    assert finish(start_ranks(count, "train", 12, 100, last=node)) == straight


def test_a_changed_number_of_ranks_resumes_with_a_warning(start_ranks, toy, place):
    alone = toy().train_to(2)

    ranks = start_ranks(2, "train", 2, 1)

    assert finish(ranks) == f"weights {alone.weights()}"
    assert "ranks has gone from 1 to 2" in ranks[0].output


def test_failures_reach_every_rank_and_sharded_state_is_refused(start_ranks, place):
    ranks = start_ranks(2, "fail_on_one_rank")
    finish(ranks)

    causes = {
        "unsaveable": "Cannot save extras['odd']['left'][0]",
        "uneven": "One rank is at step 1 and another at step 2",
        "unreadable": "Could not list",
        "unwritable": "Could not save step 1",
        "zero": "ZeroRedundancyOptimizer splits the state among ranks",
        "fsdp": "DTensor splits the state among ranks",
    }
    for rank in ranks:
        said = dict(line.partition(": ")[::2] for line in rank.output.splitlines())
        for name, cause in causes.items():
            assert cause in said[name]
    assert stored(place) == []


def test_ranks_without_a_process_group_are_refused(toy, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")

    with pytest.raises(CheckpointError, match="init_process_group"):
        toy().resume()


def test_accumulating_under_ddp_syncs_once_a_step_and_equals_the_large_batch(start_ranks):
    assert finish(start_ranks(2, "accumulate")) == "syncs 2"


@pytest.mark.parametrize("count", [1, 3])
def test_the_example_resumes_to_the_same_weights(start_ranks, place, count):
    flags = ["--steps", 8, "--save-every", 3, "--width", 8, "--layers", 1, "--batch-size", 8]
    straight = finish(start_ranks(count, *flags, "--accumulate", 2, script=EXAMPLE))
    for path in sorted(place.glob("*/*"))[1:]:
        path.unlink()

    resumed = start_ranks(count, *flags, "--accumulate", 2, script=EXAMPLE)

    assert finish(resumed) == straight
    assert straight.startswith("weights sha256 ")
    assert "starting after step 3" in resumed[0].output
