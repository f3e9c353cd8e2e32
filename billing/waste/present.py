"""What each machine's GPUs are doing at this moment."""

import math
from collections import defaultdict
from datetime import datetime
from fractions import Fraction

from fleet.models import Allocation, Gpu, HostStatus, Instance, InstanceState
from fleet.telemetry import idleness


class Present:
    def __init__(self, now: datetime) -> None:
        running = Instance.objects.filter(state=InstanceState.RUNNING)
        self._cards, launched_for = dict[int, int](), dict[int, str]()
        for pk, count, run in running.values_list("pk", "gpu_count", "attempt__launch__run"):
            self._cards[pk], launched_for[pk] = math.ceil(count), run or ""
        holders = defaultdict(list)
        for allocation in Allocation.objects.filter(ended_at=None):
            holders[allocation.gpu_id].append(allocation)
        # In GPUs, by machine and run. As in the meter, a machine's own payer has what is not held.
        self._paid: dict[tuple[int, str], Fraction] = defaultdict(Fraction)
        self._idle: dict[tuple[int, str], Fraction] = defaultdict(Fraction)
        self.measured = 0
        for pk, cards in self._cards.items():
            self._paid[pk, launched_for[pk]] += cards
        gpus = Gpu.objects.filter(present=True, host__status=HostStatus.ATTACHED)
        for gpu in (
            gpus.filter(host__instance__in=running).select_related("host").defer("host__latest")
        ):
            if (pk := gpu.host.instance_id or 0) not in launched_for:
                continue  # it started between our two queries
            idle = idleness.is_idle(gpu, now)
            self.measured += idle is not None
            promised = max(1, sum(allocation.share for allocation in holders[gpu.pk]))
            self._idle[pk, launched_for[pk]] += bool(idle)
            for allocation in holders[gpu.pk]:
                share = allocation.share / promised
                for run, change in ((allocation.run, share), (launched_for[pk], -share)):
                    self._paid[pk, run] += change
                    self._idle[pk, run] += change if idle else 0

    @property
    def gpus(self) -> int:
        return max(self.measured, sum(self._cards.values()))

    def idle_share(self, instance_id: int, run: str) -> Fraction:
        """Of the GPUs that this run, or no run, pays for there."""
        paid = self._paid.get((instance_id, run), 0)
        return min(Fraction(1), self._idle[instance_id, run] / paid) if paid > 0 else Fraction(0)
