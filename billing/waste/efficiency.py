"""What a busy GPU-hour cost, and how much of the time we can speak for."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from django.db.models import Q

from billing.models import Kind
from billing.waste.lines import Lines, Payer
from core.money import to_dollars
from core.periods import DAY, HOUR, days, midnight, next_month, to_seconds
from fleet.models import RunningInterval


@dataclass(frozen=True)
class Efficiency:
    """For the compute of machines that have a price. Hours are floats; money is not."""

    measured_micros: int = 0
    busy_hours: float = 0.0
    idle_hours: float = 0.0
    unmeasured_hours: float = 0.0

    def __add__(self, other: "Efficiency") -> "Efficiency":
        return Efficiency(
            self.measured_micros + other.measured_micros,
            self.busy_hours + other.busy_hours,
            self.idle_hours + other.idle_hours,
            self.unmeasured_hours + other.unmeasured_hours,
        )

    @property
    def cost_per_busy_hour(self) -> Decimal | None:
        return self._per(self.busy_hours)

    @property
    def cost_per_measured_hour(self) -> Decimal | None:
        """What a busy hour would cost if nothing stood idle."""
        return self._per(self.busy_hours + self.idle_hours)

    @property
    def hours(self) -> float:
        return self.busy_hours + self.idle_hours + self.unmeasured_hours

    @property
    def measured_percent(self) -> float | None:
        return round(100 * (1 - self.unmeasured_hours / self.hours), 1) if self.hours else None

    def _per(self, hours: float) -> Decimal | None:
        return to_dollars(round(self.measured_micros / Decimal(hours))) if hours > 0 else None


def by_payer(spent: Lines, month: date, now: datetime) -> dict[Payer, Efficiency]:
    """A line has the same share of its machine's GPU time that day as it has of its cost."""
    compute = Kind.COMPUTE.value
    cost: Counter[tuple[int | None, date]] = Counter()
    for line, total in spent.items():
        if line.kind == compute:
            cost[line.instance, line.day] += total.micros
    gpu_hours = _gpu_hours(month, now)
    sums: dict[Payer, list[Any]] = defaultdict(lambda: [0, 0.0, 0.0, 0.0])
    midnights = {day: to_seconds(midnight(day)) for day in days(month, next_month(month))}
    for line, total in spent.items():
        ran = line.kind == compute and gpu_hours.get((line.instance or 0, midnights[line.day]))
        if ran and (whole := cost[line.instance, line.day]) > 0:
            theirs = sums[line.team_id, line.purpose, line.owner]
            theirs[0] += total.busy + total.idle
            theirs[1] += ran * total.busy / whole
            theirs[2] += ran * total.idle / whole
            theirs[3] += ran * total.unmeasured / whole
    return {payer: Efficiency(*theirs) for payer, theirs in sums.items()}


def _gpu_hours(month: date, now: datetime) -> dict[tuple[int, int], float]:
    """By machine and midnight."""
    first, last = midnight(month), min(midnight(next_month(month)), now)
    starts = RunningInterval.objects.filter(
        Q(ended_at=None) | Q(ended_at__gt=first), started_at__lt=last
    )
    hours: dict[tuple[int, int], float] = defaultdict(float)
    for pk, gpus, began, ended in starts.values_list(
        "instance", "gpu_count", "started_at", "ended_at"
    ):
        start, end = to_seconds(max(began, first)), to_seconds(min(ended or now, last))
        count = float(gpus)
        for day in range(start // DAY * DAY, end, DAY):
            hours[pk, day] += count * (min(end, day + DAY) - max(start, day)) / HOUR
    return hours
