"""What follows from a run's steps: its pace, its risk and any stall."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from django.conf import settings
from django.utils import timezone

from training.costs import Cost
from training.models import Attempt, Run, RunState

_STALLED_AFTER_STEPS = 10


def stalled_since(attempt: Attempt, heard_at: datetime) -> datetime | None:
    """As of when its host was last heard, because silence tells nothing of the steps."""
    run = attempt.run
    finished = run.total_steps and (attempt.step or 0) >= run.total_steps
    if not attempt.stepped_at or attempt.phase or finished:
        return None
    usual = timedelta(seconds=_STALLED_AFTER_STEPS * (attempt.step_seconds or 0))
    quiet = heard_at - attempt.stepped_at
    return attempt.stepped_at if quiet >= max(settings.GPULEDGER_STALLED_AFTER, usual) else None


@dataclass(frozen=True)
class Outlook:
    """Each is None where it is not known, or the run is not at work."""

    steps_per_second: float | None = None
    seconds_left: float | None = None
    expected_cost: Decimal | None = None
    at_risk: Decimal | None = None
    """What the work since the last durable checkpoint cost."""
    wasted: Decimal | None = None
    """Since it stalled."""
    phase: str = ""


def outlook(run: Run, attempt: Attempt | None, cost: Cost) -> Outlook:
    if not attempt or attempt.ended_at or not attempt.started_at:
        return Outlook()
    now, pace = timezone.now(), attempt.step_seconds
    if pace and run.step is not None:
        unsaved = max(0, run.step - (run.checkpoint_step or 0)) * pace
    else:
        unsaved = (now - attempt.started_at).total_seconds()
    at_risk = cost.over(unsaved)
    if run.stalled_since:
        return Outlook(
            0, at_risk=at_risk, wasted=cost.over((now - run.stalled_since).total_seconds())
        )
    left = expected = None
    if pace and run.total_steps and run.state == RunState.RUNNING:
        left = max(0, run.total_steps - (run.step or 0)) * pace
        expected = None if cost.dollars is None else cost.dollars + (cost.over(left) or 0)
    return Outlook(1 / pace if pace else None, left, expected, at_risk, phase=attempt.phase)
