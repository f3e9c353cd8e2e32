"""A short and harsh part of the week. benchmarks/simulated_week.py plays the whole."""

from datetime import timedelta

import pytest

from core.periods import HOUR
from fleet.models import Allocation
from simulator.cloud import SimulatedCloud
from simulator.week import audit, demand
from simulator.week.play import Week
from training.models import Job


def test_a_rush_with_mishaps_books_no_gpu_twice_and_loses_no_run_or_machine(
    db, clock, settings, monkeypatch
):
    settings.GPULEDGER_CLOUD = "simulator.cloud.SimulatedCloud"
    settings.GPULEDGER_SYNC_INTERVAL = timedelta(minutes=30)
    monkeypatch.setattr(SimulatedCloud, "world", None)
    ten_to_six = demand.START + 22 * HOUR - 600
    week = Week("autoscaled", clock.move_to, start=ten_to_six, seconds=900, haste=12, harshness=100)

    week.play()
    week.wind_down()

    found = audit.figures(week.start, week.end)
    assert {"succeeded", "preempted", "displaced", "host_lost"} <= set(found.attempts)
    assert not Job.objects.filter(attempt__run__name="serve", accepted=True, queue_depth=None)
    twin = Allocation.objects.last()
    twin.pk = None
    twin.save()
    with pytest.raises(audit.AuditError, match="overlaps"):
        audit.check_outcome(week.jobs, [])
