"""One pass over the runs that need something done.

Allocating GPUs and ending machines are separate transactions, because a sync takes their two locks
in the other order.
"""

import logging
import time
from collections.abc import Callable
from datetime import datetime, timedelta
from functools import partial

from django.core.exceptions import ValidationError
from django.db import InterfaceError, OperationalError, transaction
from django.utils import timezone

from training import budgeting, lifecycle
from training.models import Priority, Run, RunMarket, RunState
from training.scheduling import caps, choosing, machines, placing, watching

logger = logging.getLogger(__name__)

_SOON, _LATER = timedelta(seconds=2), timedelta(seconds=10)
# The GPUs that an attempt has just left look busy until their next report.
_LAUNCH_AFTER = timedelta(seconds=20)
# Then the meter and the agents' reports get their turn.
_WATCH_FOR_S = 1.0


def run_once() -> bool:
    """Returns whether there is more to do at once."""
    until = time.monotonic() + _WATCH_FOR_S
    due = Run.objects.filter(due_at__lte=timezone.now(), waiting_since=None).order_by("due_at")
    left = list(due.values_list("pk", flat=True))
    while left and time.monotonic() < until:
        _guarded(left.pop(0), _advance)
    waiting = Run.objects.exclude(waiting_since=None).values_list("priority", "pk")
    if queue := sorted((Priority.values.index(priority), pk) for priority, pk in waiting):
        hosts = placing.survey(timezone.now())
        for _, run_id in queue:
            _guarded(run_id, partial(_place, hosts=hosts))
    return bool(left)


def _guarded(run_id: int, step: Callable[[int], None]) -> None:
    """One run's trouble must not hold up the others."""
    try:
        step(run_id)
    except (OperationalError, InterfaceError):
        raise
    except Exception:
        logger.exception("Could not advance run %s", run_id)
        Run.objects.filter(pk=run_id).update(due_at=timezone.now() + _LATER)


def _advance(run_id: int) -> None:
    with transaction.atomic():
        run, now = lifecycle.lock(run_id), timezone.now()
        if attempt := run.attempts.filter(ended_at=None).first():
            watching.watch(run, attempt, now)
        if not run.waiting_since:
            run.due_at = _next_look(run, now)
            run.save(update_fields=["due_at"])
    if not machines.all_gone(run):
        with transaction.atomic():
            machines.release(lifecycle.lock(run_id), timezone.now())


def _next_look(run: Run, now: datetime) -> datetime | None:
    if run.ended:
        return None if machines.all_gone(run) else now + _SOON * 2
    # Agents wake us for whatever they see first.
    calm = run.state == RunState.RUNNING and not run.attempts.filter(
        ended_at=None, jobs__ended_at__isnull=False
    )
    return min(now + _LATER, run.deadline or now + _LATER) if calm else now + _SOON


def _place(run_id: int, hosts: list[choosing.Machine]) -> None:
    run, now = Run.objects.get(pk=run_id), timezone.now()
    if run.held_since and run.due_at and run.due_at > now:
        return
    choice = choosing.choose(placing.need_of(run, now), hosts)
    if choice.seats:
        try:
            with transaction.atomic():
                if _still_waits(run := lifecycle.lock(run_id), now):
                    if not budgeting.admit(run, budgeting.price_of_seats(choice.seats)):
                        return  # the next in the queue may have these GPUs
                    placing.start(run, choice.seats)
        except ValidationError:
            logger.info("The GPUs chosen for run %s were taken meanwhile", run_id)
        choosing.take(choice.seats)
    elif run.due_at and run.due_at <= now:
        with transaction.atomic():
            if _still_waits(run := lifecycle.lock(run_id), now):
                _wait(run, choice, now)


def _still_waits(run: Run, now: datetime) -> bool:
    """Its machines cost money while it waits, so it can meet a cap here too."""
    if run.waiting_since and (cap := caps.nearest(run, now)).at <= now:
        run.stop = cap.kind
        run.save(update_fields=["stop"])
        watching.end_stopped(run)
    return run.waiting_since is not None


def _wait(run: Run, choice: choosing.Choice, now: datetime) -> None:
    assert run.waiting_since
    machines.release(run, now)
    if (unused := machines.never_used(run)) >= machines.UNUSED_MACHINES_A_NODE * run.nodes:
        advice = "Check that the image has NVIDIA's driver, and that it can reach this server."
        why = f"It launched {unused} machines that never took its job. {advice}"
        lifecycle.end(run, RunState.FAILED, why)
        return
    coming, reason = False, choice.why_not
    if run.market != RunMarket.EXISTING and choice.may_launch and not _may_go_back(run, now):
        coming, news = machines.provide(run, now)
        reason = news if coming else f"{reason} {news}"
    if run.held_since and run.due_at and run.due_at <= now:
        # The place that it was held for has gone, but there may be a decision to hear of.
        budgeting.admit(run, budgeting.last_price(run))
    if run.held_since or run.ended:
        return
    state = run.state
    if state in (RunState.QUEUED, RunState.LAUNCHING):
        state = RunState.LAUNCHING if coming else RunState.QUEUED
    lifecycle.move(run, state, reason)
    run.due_at = now + (_SOON if coming else _LATER)
    run.save(update_fields=["due_at"])


def _may_go_back(run: Run, now: datetime) -> bool:
    """Its own code has just failed on hosts that it did not launch, and they may take it again."""
    last = run.attempts.last()
    if not last or not run.waiting_since or now - run.waiting_since > _LAUNCH_AFTER:
        return False
    return not last.jobs.exclude(fault="").exists() and not machines.of(run).exists()
