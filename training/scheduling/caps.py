"""When a run meets its cap on hours or on dollars."""

from datetime import datetime, timedelta
from typing import NamedTuple

from core.money import format_usd, to_micros
from training import costs
from training.models import Run


class Cap(NamedTuple):
    at: datetime
    kind: str


def nearest(run: Run, now: datetime) -> Cap:
    """If it works from now on, at its present rate."""
    used = sum(attempt.seconds(now) for attempt in run.attempts.all())
    seconds, kind = float(run.max_hours) * 3600 - used, Run.Stop.HOURS
    if run.max_cost:
        spent = costs.against_caps([run])[run.pk]
        left = to_micros(run.max_cost) - spent.micros
        if left <= 0 or (spent.hourly and left * 3600 / spent.hourly < seconds):
            seconds, kind = left * 3600 / (spent.hourly or 1), Run.Stop.COST
    return Cap(now + timedelta(seconds=max(0, seconds)), kind)


def why_stopped(run: Run) -> str:
    if run.stop == Run.Stop.CANCELLED:
        return ""
    if run.stop == Run.Stop.COST and run.max_cost:
        return f"It reached its cap of {format_usd(run.max_cost)}."
    hours = run.max_hours.normalize()
    return f"It reached its cap of {hours:f} hour{'' if hours == 1 else 's'}."
