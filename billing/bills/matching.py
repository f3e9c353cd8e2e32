"""Setting one day's billed lines against its estimates: who pays, and why the two differ.

It makes rows, and reads and saves none.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from fractions import Fraction
from typing import NamedTuple

from billing.bills.reading.shapes import Category
from billing.metering.rules import Payer
from billing.models import BillLine, Kind, LedgerRow, Variance
from core.money import split
from fleet.models.instances import PriceSource

_ACTIVITIES = ("busy_micros", "idle_micros", "unmeasured_micros")
_PLACE = ("account", "region", "instance_type", "market")
_LABELS = ("instance_id", "volume_id", "kind", "stopped", *_PLACE, *Payer._fields)


class Estimate(NamedTuple):
    row: LedgerRow
    resource: str
    """The cloud's id for its instance or its volume."""


@dataclass(frozen=True)
class Day:
    day: date
    lines: Sequence[BillLine]
    estimates: Sequence[Estimate]
    """For machines with GPUs, and for disks."""
    ran: Mapping[int, int]
    """Seconds, by instance."""
    discounts: Mapping[str, Fraction]
    """By account: the share that our estimates already take off AWS's prices."""
    covering: Mapping[str, int]
    """For each account whose day is complete, the period that says so."""
    payer_of: Callable[[BillLine], Payer]
    """For a line that matches no estimate."""


class _Subject(NamedTuple):
    """A machine where the bill names it, and else an account's machines of one type."""

    account: str
    instance_type: str = ""
    instance_id: int | None = None
    resource: str = ""


@dataclass
class _Sides:
    estimates: list[LedgerRow] = field(default_factory=list)
    lines: list[BillLine] = field(default_factory=list)


@dataclass(frozen=True)
class Matched:
    rows: list[LedgerRow]
    variances: list[Variance]
    accounts: list[str]
    """Those whose estimates the rows stand in for."""


def match(day: Day) -> Matched:
    machines = [e for e in day.estimates if e.row.kind == Kind.COMPUTE]
    # Part of a day is worse than our estimate of all of it, but better than nothing.
    waiting = {e.row.account for e in machines} - day.covering.keys()
    lines = [line for line in day.lines if line.account not in waiting]
    by_resource: dict[str, list[LedgerRow]] = defaultdict(list)
    for estimate in day.estimates:
        by_resource[estimate.resource].append(estimate.row)
    lines = [
        line
        for line in lines
        if not line.disk or (line.resource in by_resource and line.account in day.covering)
    ]
    named = {line.resource for line in lines if line.disk or line.category == Category.USAGE}
    by_type: dict[_Subject, list[Estimate]] = defaultdict(list)
    sides: dict[_Subject, _Sides] = defaultdict(_Sides)
    for estimate in day.estimates:
        row = estimate.row
        if row.kind == Kind.COMPUTE:
            by_type[_Subject(row.account, row.instance_type)].append(estimate)
        if estimate.resource in named:
            sides[_machine(row)].estimates.append(row)
        elif row.kind == Kind.COMPUTE and row.account in day.covering:
            sides[_Subject(row.account, row.instance_type)].estimates.append(row)

    rows: dict[tuple[object, ...], LedgerRow] = {}
    for line in lines:
        subject = _Subject(line.account, line.instance_type)
        if like := by_resource.get(line.resource):
            subject = _machine(like[0])
        elif not (like := _alike(line, by_type[subject], named)):
            subject = subject._replace(resource=line.resource)
        sides[subject].lines.append(line)
        for row in _shared_like(line, like) if like else [_alone(line, day.payer_of(line))]:
            _add(rows, row)
    return Matched(
        list(rows.values()),
        [variance for item in sides.items() for variance in _variances(*item, day)],
        sorted({*day.covering, *(line.account for line in lines)}),
    )


def _machine(row: LedgerRow) -> _Subject:
    return _Subject(row.account, instance_id=row.instance_id)


def _alike(line: BillLine, of_type: Sequence[Estimate], named: set[str]) -> list[LedgerRow]:
    """Running time goes to machines that have no line of their own. Fees go to all."""
    found = [e.row for e in of_type if line.category != Category.USAGE or e.resource not in named]
    if not found and not line.resource:
        found = [e.row for e in of_type]
    found = [row for row in found if row.region == line.region] or found
    return [row for row in found if row.market == line.market] or found


def _shared_like(line: BillLine, estimates: Sequence[LedgerRow]) -> Iterator[LedgerRow]:
    weights = [getattr(row, name) for row in estimates for name in _ACTIVITIES]
    if not any(weights):  # unpriced or free, so time is all that there is to go by
        weights = [weight for row in estimates for weight in (0, 0, max(1, row.seconds))]
    parts = iter(split(line.net_micros, weights))
    for estimate in estimates:
        fields = {name: getattr(estimate, name) for name in _LABELS}
        fields |= {name: next(parts) for name in _ACTIVITIES}
        yield _billed(line, seconds=estimate.seconds, **fields)


def _alone(line: BillLine, payer: Payer) -> LedgerRow:
    place = {name: getattr(line, name) for name in _PLACE}
    amounts = {"seconds": line.seconds, "unmeasured_micros": line.net_micros}
    return _billed(line, kind=Kind.COMPUTE, **place, **amounts, **payer._asdict())


def _billed(line: BillLine, **fields: object) -> LedgerRow:
    priced = {"price_source": PriceSource.BILLED, "price_as_of": line.day}
    return LedgerRow(day=line.day, billed=True, counts=False, **priced, **fields)


def _add(rows: dict[tuple[object, ...], LedgerRow], row: LedgerRow) -> None:
    key = tuple(getattr(row, name) for name in _LABELS)
    if (kept := rows.setdefault(key, row)) is not row:
        for name in _ACTIVITIES if row.instance_id else (*_ACTIVITIES, "seconds"):
            setattr(kept, name, getattr(kept, name) + getattr(row, name))


def _variances(subject: _Subject, sides: _Sides, day: Day) -> Iterator[Variance]:
    """The estimate goes with the bill that covers it. Another month's bill may add a late line."""
    home = day.covering.get(subject.account) or sides.lines[0].period_id
    for period_id in sorted({home, *(line.period_id for line in sides.lines)}):
        lines = [line for line in sides.lines if line.period_id == period_id]
        estimates = sides.estimates if period_id == home else []
        if lines or estimates:
            variance = Variance(period_id=period_id, **subject._asdict())
            variance.instance_type = (estimates or lines)[0].instance_type
            _explain(variance, estimates, lines, day)
            yield variance


def _explain(
    variance: Variance,
    estimates: Sequence[LedgerRow],
    lines: Sequence[BillLine],
    day: Day,
) -> None:
    """Its estimate and its causes always sum to its lines' net amortized cost."""
    machines = [row for row in estimates if row.kind == Kind.COMPUTE]
    variance.estimate, compute = _cost(estimates), _cost(machines)
    variance.disks_billed = sum(line.net_micros for line in lines if line.disk)
    variance.disks = variance.disks_billed - (variance.estimate - compute)
    usage = []
    for line in (line for line in lines if not line.disk):
        if line.category == Category.DISCOUNT:
            variance.discounts += line.net_micros
            continue
        variance.discounts += line.net_micros - line.amortized_micros
        if line.category == Category.USAGE:
            usage.append(line)
        else:
            variance.commitments += line.amortized_micros

    instances = {row.instance_id for row in machines if row.instance_id}
    variance.estimated_seconds = sum(day.ran.get(instance, 0) for instance in instances)
    variance.billed_seconds = sum(line.seconds for line in usage)
    billed = sum(line.amortized_micros for line in usage)
    if not usage or not machines:
        variance.unseen, variance.unbilled = billed, -compute
        return

    def for_hours_of(some: Sequence[BillLine], cost: int) -> int:
        if not variance.estimated_seconds or not variance.billed_seconds:
            return cost * len(some) // len(usage)
        return cost * sum(line.seconds for line in some) // variance.estimated_seconds

    # Rates are compared before discounts, so that one which we expected explains nothing.
    off = day.discounts.get(variance.account, Fraction(0))
    listed = _cost([row for row in machines if row.price_source != PriceSource.ENTERED])
    gross = compute + (round(listed * off / (1 - off)) if off < 1 else 0)
    committed = [line for line in usage if line.committed]
    saved = sum(line.amortized_micros for line in committed) - for_hours_of(committed, gross)
    variance.hours = for_hours_of(usage, compute) - compute
    variance.discounts += for_hours_of(usage, gross) - for_hours_of(usage, compute)
    variance.commitments += saved
    variance.rates = billed - for_hours_of(usage, gross) - saved


def _cost(rows: Sequence[LedgerRow]) -> int:
    return sum(getattr(row, name) for row in rows for name in _ACTIVITIES)
