"""The record of a run's stalls. Whoever calls holds the run's lock."""

from collections.abc import Sequence
from datetime import datetime

from django.conf import settings

from fleet.telemetry import idleness
from training.models import Attempt, Job, Stall


def note(attempt: Attempt, jobs: Sequence[Job], since: datetime, now: datetime) -> None:
    gpus = [allocation.gpu for job in jobs for allocation in job.allocations.all()]
    idle = sum(bool(idleness.is_idle(gpu, now)) for gpu in gpus)
    seen = {"step": attempt.step or 0, "gpus": len(gpus), "idle_gpus": idle}
    Stall.objects.get_or_create(attempt=attempt, started_at=since, defaults=seen)


def end(attempt: Attempt, at: datetime) -> None:
    unfinished = attempt.stalls.filter(ended_at=None)
    # Word of a step can come late, and show that it never was one.
    unfinished.filter(started_at__gt=at - settings.GPULEDGER_STALLED_AFTER).delete()
    unfinished.update(ended_at=at)
