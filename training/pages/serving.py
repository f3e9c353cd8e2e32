"""What a job tells of itself besides its steps: its queue depth, and its adaptive helpers."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from core.pages.tags import UNKNOWN, significant
from training.models import Attempt, Run

# A helper reports only when something changes, so an older status may still be true.
_STATUS_LASTS = timedelta(seconds=60)


@dataclass(frozen=True)
class Depth:
    requests: int
    """Over the nodes that have reported one."""
    at: datetime
    """Of the oldest of those reports."""
    stale: bool


def depth(attempt: Attempt | None, now: datetime) -> Depth | None:
    if not attempt or attempt.ended_at:
        return None
    jobs = [job for job in attempt.jobs.all() if not job.ended_at]
    if not (times := [job.queue_depth_at for job in jobs if job.queue_depth_at]):
        return None
    stale = any(job.queue_depth_at and job.fresh_queue_depth(now) is None for job in jobs)
    return Depth(sum(job.queue_depth or 0 for job in jobs), min(times), stale)


@dataclass(frozen=True)
class HelperCard:
    name: str
    at: datetime
    stale: bool
    figures: list[tuple[str, str]]


def helper_cards(run: Run, attempt: Attempt | None, now: datetime) -> list[HelperCard]:
    at_work_since = attempt.placed_at if attempt and not attempt.ended_at else None
    cards = []
    for helper in run.helpers:
        at = datetime.fromisoformat(helper["at"])
        stale = not at_work_since or at < max(at_work_since, now - _STATUS_LASTS)
        figures = [(label, _written(value)) for label, value in helper["status"]]
        cards.append(HelperCard(helper["name"], at, stale, figures))
    return cards


def _written(value: Any) -> str:
    match value:
        case None:
            return UNKNOWN
        case bool():
            return "Yes" if value else "No"
        case int():
            return f"{value:,}"
        case float():
            return significant(value)
    return str(value)
