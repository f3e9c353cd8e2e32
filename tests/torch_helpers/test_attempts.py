"""Attempts and runs that share a place."""

import pytest

from gpuledger_torch import CheckpointError
from tests.torch_helpers.toy import stored


def test_the_last_three_are_kept_across_attempts_each_under_its_own_prefix(toy, place):
    toy(RUN_ID=7, ATTEMPT=1).save_steps(1, 2, 3)
    toy(RUN_ID=7, ATTEMPT=2).save_steps(4)

    assert sorted(str(path.relative_to(place)) for path in place.glob("*/*")) == [
        "0001-run-7-attempt-1/000002-step-2.pt",
        "0001-run-7-attempt-1/000003-step-3.pt",
        "0001-run-7-attempt-2/000001-step-4.pt",
    ]


@pytest.mark.parametrize("starts_late", [False, True])
def test_a_superseded_attempt_neither_wins_nor_prunes_its_successor(toy, place, starts_late):
    old, new = toy(RUN_ID=7, ATTEMPT=9), toy(RUN_ID=7, ATTEMPT=10)
    if not starts_late:
        old.save_steps(1)
    new.resume()
    new.save_steps(2, 3, 4)

    old.resume()
    old.save_steps(50, 60, 70, 80)

    assert toy(RUN_ID=7, ATTEMPT=11).resume() == 4
    assert sorted(stored(place)) == [2, 3, 4, 60, 70, 80]
    new.save_steps(5)
    assert stored(place) == [3, 4, 5]


def test_a_folder_passed_among_runs_and_a_laptop_keeps_making_progress(toy, place):
    owners = [(9, 3), (10, 1), None, None, (2, 1), (2, 2), (9, 4), None]

    for done, owner in enumerate(owners):
        job = toy(RUN_ID=owner[0], ATTEMPT=owner[1]) if owner else toy()
        assert job.resume() == done
        job.train_to(done + 1)

    assert stored(place) == [6, 7, 8]
    assert len(list(place.iterdir())) == 3


def test_starting_afresh_over_old_checkpoints_warns_and_keeps_the_new_ones(toy, caplog):
    toy().save_steps(100, 200, 300)

    toy().save_steps(1)

    assert toy().resume() == 1
    assert "holds step 300, but load_latest() was not called" in caplog.text


def test_other_files_in_the_place_are_left_alone(toy, place):
    theirs = [place / "best.pt", place / "0001-local/step-1.pt", place / "2026/a.pt.partial"]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.touch()

    job = toy(keep=1)
    assert job.resume() == 0
    job.save_steps(1, 2)

    assert all(path.exists() for path in theirs)


def test_another_runs_place_is_only_read_and_only_until_there_is_a_checkpoint(toy, tmp_path):
    other = tmp_path / "other"
    toy(other, RUN_ID=1, ATTEMPT=5).save_steps(10, 20, 30)
    clone = toy(RUN_ID=2, ATTEMPT=1, RESUME_FROM=other, EXPECTED_STEP=30, keep=1)

    assert clone.resume() == 30
    clone.save_steps(31, 32)

    assert toy(RUN_ID=2, ATTEMPT=2, RESUME_FROM=other).resume() == 32
    assert stored(other) == [10, 20, 30]


def test_it_does_not_start_from_zero_when_a_checkpoint_is_expected(toy):
    with pytest.raises(CheckpointError, match=r"no checkpoint in .* although step 500 was saved"):
        toy(EXPECTED_STEP=500).resume()


def test_finding_less_than_was_promised_is_warned_of(toy, tmp_path, caplog):
    assert toy(RESUME_FROM=tmp_path / "empty").resume() == 0
    toy().save_steps(400)
    assert toy(EXPECTED_STEP=500).resume() == 400

    assert "so training starts from step 0" in caplog.messages[0]
    assert caplog.messages[1] == "Step 500 was saved, but the newest to load is step 400"
