"""Why a billed cost differs from its estimate. These rules are pure, and in micro-dollars."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from billing.bills.reading.shapes import Category
from billing.models import Kind
from fleet.models.instances import PriceSource


class Line(NamedTuple):
    """A `BillLine`. There are too many to load as models."""

    period_id: int
    account: str
    region: str
    resource: str
    disk: bool
    instance_type: str
    market: str
    category: str
    committed: bool
    team: str
    purpose: str
    owner: str
    seconds: int
    amortized_micros: int
    net_micros: int


class Estimate(NamedTuple):
    """A `LedgerRow` that a bill can cover."""

    instance_id: int
    volume_id: str
    kind: str
    stopped: bool
    account: str
    region: str
    instance_type: str
    market: str
    team_id: int | None
    purpose: str
    owner: str
    run: str
    seconds: int
    busy_micros: int
    idle_micros: int
    unmeasured_micros: int
    price_source: str
    provider_id: str

    @property
    def resource(self) -> str:
        return self.volume_id or self.provider_id


@dataclass(slots=True)
class Difference:
    """A `Variance`."""

    period_id: int
    account: str
    instance_type: str
    instance_id: int | None
    resource: str
    estimated_seconds: int = 0
    billed_seconds: int = 0
    estimate: int = 0
    hours: int = 0
    rates: int = 0
    commitments: int = 0
    discounts: int = 0
    disks: int = 0
    disks_billed: int = 0
    unseen: int = 0
    unbilled: int = 0


def explain(
    found: Difference,
    estimates: Sequence[Estimate],
    lines: Sequence[Line],
    ran: Mapping[int, int],
    discount: Fraction | None,
) -> None:
    """Its estimate and its causes always sum to its lines' net amortized cost."""
    machines = [estimate for estimate in estimates if estimate.kind == Kind.COMPUTE]
    found.estimate, compute = _cost(estimates), _cost(machines)
    found.disks_billed = sum(line.net_micros for line in lines if line.disk)
    found.disks = found.disks_billed - (found.estimate - compute)
    usage = []
    for line in (line for line in lines if not line.disk):
        if line.category == Category.DISCOUNT:
            found.discounts += line.net_micros
            continue
        found.discounts += line.net_micros - line.amortized_micros
        if line.category == Category.USAGE:
            usage.append(line)
        else:
            found.commitments += line.amortized_micros

    found.estimated_seconds = sum(ran.get(pk, 0) for pk in {m.instance_id for m in machines})
    found.billed_seconds = sum(line.seconds for line in usage)
    billed = sum(line.amortized_micros for line in usage)
    if not usage or not machines:
        found.unseen, found.unbilled = billed, -compute
        return

    def for_hours_of(some: Sequence[Line], cost: int) -> int:
        if not found.estimated_seconds or not found.billed_seconds:
            return cost * len(some) // len(usage)
        return cost * sum(line.seconds for line in some) // found.estimated_seconds

    committed = [line for line in usage if line.committed]
    paid_ahead = sum(line.amortized_micros for line in committed)
    ours, ours_committed = for_hours_of(usage, compute), for_hours_of(committed, compute)
    # A discount that our estimate expected explains nothing, so it comes off both sides.
    entered = all(machine.price_source == PriceSource.ENTERED for machine in machines)
    off = 0 if entered else discount or 0
    expected, expected_committed = round(billed * off), round(paid_ahead * off)
    saved = paid_ahead - expected_committed - ours_committed
    found.hours = ours - compute
    found.discounts += expected
    found.commitments += saved
    found.rates = billed - expected - ours - saved


def _cost(estimates: Iterable[Estimate]) -> int:
    return sum(e.busy_micros + e.idle_micros + e.unmeasured_micros for e in estimates)
