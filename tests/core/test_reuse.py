import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from core.reuse import LASTS, RENEWED_AFTER, Reused
from tests.support.patience import PATIENCE

NOW = datetime(2026, 11, 10, tzinfo=UTC)
AGEING = NOW + RENEWED_AFTER + timedelta(seconds=1)


class Slow:
    """Makes a report once it is let go."""

    def __init__(self, report):
        self.report, self.calls = report, 0
        self.begun, self.let_go = threading.Event(), threading.Event()

    def __call__(self):
        self.calls += 1
        self.begun.set()
        assert self.let_go.wait(PATIENCE)
        return self.report


def broken():
    raise ValueError("The report is broken.")


def test_a_large_report_is_reused_for_its_own_key_until_it_is_old():
    reused, make = Reused(lambda report: True), count().__next__
    asked = [("May", NOW), ("June", NOW), ("May", NOW + timedelta(seconds=1)), ("May", NOW + LASTS)]

    assert [reused.get(key, now, make) for key, now in asked] == [0, 1, 0, 2]


def test_a_small_report_is_made_anew_each_time():
    reused, make = Reused(lambda report: False), count().__next__

    assert [reused.get("May", NOW, make) for _ in range(2)] == [0, 1]


def test_a_report_in_use_is_renewed_once_and_nobody_waits_for_it():
    reused, newer = Reused(lambda report: True, renews=True), Slow("new")
    reused.get("May", NOW, lambda: "old")

    assert [reused.get("May", AGEING, newer) for _ in range(3)] == ["old"] * 3
    newer.let_go.set()
    assert (reused.get("May", NOW + LASTS, broken), newer.calls) == ("new", 1)


def test_a_slow_report_is_made_once_for_all_who_ask_and_holds_up_no_other():
    reused, may = Reused(lambda report: True), Slow("May's")
    with ThreadPoolExecutor() as threads:
        asking = [threads.submit(reused.get, "May", NOW, may) for _ in range(3)]
        assert may.begun.wait(PATIENCE)
        assert reused.get("June", NOW, lambda: "June's") == "June's"
        may.let_go.set()

    assert ([each.result() for each in asking], may.calls) == (["May's"] * 3, 1)


def test_a_report_that_failed_is_tried_again_and_an_old_one_never_stands_in():
    reused = Reused(lambda report: True, renews=True)
    reused.get("May", NOW, lambda: "old")
    assert reused.get("May", AGEING, broken) == "old"

    with pytest.raises(ValueError, match="broken"):
        reused.get("May", NOW + LASTS, broken)
    assert reused.get("May", NOW + LASTS, lambda: "new") == "new"
