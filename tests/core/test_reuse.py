from datetime import UTC, datetime, timedelta
from itertools import count

from core.reuse import LASTS, Reused

NOW = datetime(2026, 11, 10, tzinfo=UTC)


def test_a_large_report_is_reused_for_its_own_key_until_it_is_old():
    reused, make = Reused(lambda report: True), count().__next__
    asked = [("May", NOW), ("June", NOW), ("May", NOW + timedelta(seconds=1)), ("May", NOW + LASTS)]

    assert [reused.get(key, now, make) for key, now in asked] == [0, 1, 0, 2]


def test_a_small_report_is_made_anew_each_time():
    reused, make = Reused(lambda report: False), count().__next__

    assert [reused.get("May", NOW, make) for _ in range(2)] == [0, 1]
