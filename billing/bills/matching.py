"""Setting one day's billed lines against its estimates, to see who pays. These rules are pure."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from billing.bills.reading.shapes import Category
from billing.bills.variances import Difference, Estimate, Line, explain
from billing.metering.rules import Payer
from billing.models import Kind
from core.money import split
from fleet.models import Market


class Billed(NamedTuple):
    """A ledger row. Its fields are the first of an `Estimate`'s, which it copies by position."""

    instance_id: int | None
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


_LABELS = Billed._fields.index("seconds")


@dataclass(frozen=True)
class Day:
    lines: Sequence[Line]
    estimates: Sequence[Estimate]
    """For machines with GPUs, and for disks."""
    ran: Mapping[int, int]
    """Seconds, by instance."""
    discounts: Mapping[str, Fraction]
    """By account: the share that our estimates already take off AWS's prices."""
    covering: Mapping[str, int]
    """For each account whose day is complete, the period that says so."""
    payer_of: Callable[[Line], Payer]
    """For a line that matches no estimate."""


class _Subject(NamedTuple):
    """A machine where the bill names it, and else an account's machines of one type."""

    account: str
    instance_type: str = ""
    instance_id: int | None = None
    resource: str = ""


@dataclass
class _Sides:
    estimates: list[Estimate] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)


@dataclass(frozen=True)
class Matched:
    rows: list[Billed]
    differences: list[Difference]
    accounts: list[str]
    """Those whose estimates the rows stand in for."""


def match(day: Day) -> Matched:
    by_resource: dict[str, list[Estimate]] = defaultdict(list)
    by_type: dict[_Subject, list[Estimate]] = defaultdict(list)
    for estimate in day.estimates:
        by_resource[estimate.resource].append(estimate)
        if estimate.kind == Kind.COMPUTE:
            by_type[_Subject(estimate.account, estimate.instance_type)].append(estimate)
    # Part of a day is worse than our estimate of all of it, but better than nothing.
    waiting = {subject.account for subject in by_type} - day.covering.keys()
    lines = [
        line
        for line in day.lines
        if line.account not in waiting
        and (not line.disk or (line.resource in by_resource and line.account in day.covering))
    ]

    named = {line.resource for line in lines if line.disk or line.category == Category.USAGE}
    sides: dict[_Subject, _Sides] = defaultdict(_Sides)
    for estimate in day.estimates:
        if estimate.resource in named:
            sides[_machine(estimate)].estimates.append(estimate)
        elif estimate.kind == Kind.COMPUTE and estimate.account in day.covering:
            sides[_Subject(estimate.account, estimate.instance_type)].estimates.append(estimate)

    rows: dict[tuple[object, ...], Billed] = {}
    for line in lines:
        subject = _Subject(line.account, line.instance_type)
        if like := by_resource.get(line.resource):
            subject = _machine(like[0])
        elif not (like := _alike(line, by_type.get(subject, []), named)):
            subject = subject._replace(resource=line.resource)
        sides[subject].lines.append(line)
        for row in _shared_like(line, like) if like else [_alone(line, day.payer_of(line))]:
            kept = rows.get(row[:_LABELS])
            rows[row[:_LABELS]] = _merged(kept, row) if kept else row
    return Matched(
        list(rows.values()),
        [difference for item in sides.items() for difference in _differences(*item, day)],
        sorted({*day.covering, *(line.account for line in lines)}),
    )


def _machine(estimate: Estimate) -> _Subject:
    return _Subject(estimate.account, instance_id=estimate.instance_id)


def _alike(line: Line, of_type: Sequence[Estimate], named: set[str]) -> list[Estimate]:
    """Running time goes to machines that have no line of their own. Fees go to all."""
    if line.market == Market.CAPACITY_BLOCK:  # its fee may fall on a day before it runs
        return [] if line.team else [e for e in of_type if e.market == line.market]
    found = [e for e in of_type if line.category != Category.USAGE or e.resource not in named]
    if not found and not line.resource:
        found = list(of_type)
    found = [estimate for estimate in found if estimate.region == line.region] or found
    return [estimate for estimate in found if estimate.market == line.market] or found


def _shared_like(line: Line, estimates: Sequence[Estimate]) -> Iterator[Billed]:
    weights = [w for e in estimates for w in (e.busy_micros, e.idle_micros, e.unmeasured_micros)]
    if not any(weights):  # unpriced or free, so time is all that there is to go by
        weights = [weight for e in estimates for weight in (0, 0, max(1, e.seconds))]
    parts = split(line.net_micros, weights)
    for index, estimate in enumerate(estimates):
        yield Billed._make((*estimate[: _LABELS + 1], *parts[3 * index : 3 * index + 3]))


def _alone(line: Line, payer: Payer) -> Billed:
    place = (line.account, line.region, line.instance_type, line.market)
    return Billed(
        None, "", Kind.COMPUTE.value, False, *place, *payer, line.seconds, 0, 0, line.net_micros
    )


def _merged(kept: Billed, row: Billed) -> Billed:
    """A machine ran its time only once, however many lines it has."""
    return kept._replace(
        seconds=kept.seconds + (0 if row.instance_id else row.seconds),
        busy_micros=kept.busy_micros + row.busy_micros,
        idle_micros=kept.idle_micros + row.idle_micros,
        unmeasured_micros=kept.unmeasured_micros + row.unmeasured_micros,
    )


def _differences(subject: _Subject, sides: _Sides, day: Day) -> Iterator[Difference]:
    """The estimate goes with the bill that covers it. Another month's bill may add a late line."""
    home = day.covering.get(subject.account) or sides.lines[0].period_id
    for period_id in sorted({home, *(line.period_id for line in sides.lines)}):
        lines = [line for line in sides.lines if line.period_id == period_id]
        estimates = sides.estimates if period_id == home else []
        if lines or estimates:
            found = Difference(period_id, *subject)
            found.instance_type = (estimates[0] if estimates else lines[0]).instance_type
            explain(found, estimates, lines, day.ran, day.discounts.get(subject.account))
            yield found
