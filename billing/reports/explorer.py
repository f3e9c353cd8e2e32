"""The cost explorer: a period's spend in groups, over time, and beside the period before."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, datetime
from decimal import ROUND_HALF_UP, Decimal
from functools import cache, cached_property
from typing import Any

from django.db.models import Q
from django.http import HttpResponse

from billing import coverage
from billing.query_fields import one_of
from billing.reports import sheets
from billing.reports.dimensions import DIMENSIONS, Dimension, Group
from billing.reports.period import INTERVALS, Period, around, like_with_like
from billing.reports.sheets import Cell, Sheet, hours
from billing.selection import Selection
from billing.spend import Total
from core.money import to_dollars
from core.reuse import Reused
from core.snapshots import snapshot

_MOVERS_SHOWN = 5
_HALF_A_CENT = 5_000
# About a tenth of a second's work.
_MANY_GROUPS = 2000


class Question(Selection):
    by = one_of(DIMENSIONS, "What to group by. Default: team.")
    interval = one_of(INTERVALS, "Default: what suits the period.")


@dataclass
class Figures:
    group: Group
    total: Total = field(default_factory=Total)
    over_time: dict[Period, Total] = field(default_factory=lambda: defaultdict(Total))
    compared: int = 0
    """Micro-dollars in the part of the period that is compared."""
    previous: int = 0

    @property
    def change(self) -> int:
        return self.compared - self.previous

    @property
    def change_percent(self) -> Decimal | None:
        if self.previous <= 0:
            return None
        return (Decimal(self.change) * 100 / self.previous).quantize(Decimal("0.1"), ROUND_HALF_UP)

    @property
    def moved(self) -> bool:
        return abs(self.change) >= _HALF_A_CENT


@dataclass(frozen=True)
class Exploration:
    period: Period
    interval: str
    dimension: Dimension
    compared: Period | None
    previous: Period | None
    previous_partly_watched: bool
    whole: Figures
    groups: list[Figures]
    """Largest first. One that spent only in the period before is here too."""
    as_of: datetime

    @cached_property
    def movers(self) -> list[Figures]:
        moved = [figures for figures in self.groups if figures.moved]
        return sorted(moved, key=lambda figures: -abs(figures.change))[:_MOVERS_SHOWN]


_recent = Reused[Exploration](lambda found: len(found.groups) > _MANY_GROUPS, renews=True)


def to_show(question: Question) -> Exploration:
    """One with thousands of groups may be half a minute old, as its `as_of` says."""
    asked = (frozenset(question.cleaned_data.items()), question.today)
    return _recent.get(asked, question.now, lambda: explore(question))


def explore(question: Question) -> Exploration:
    period, dimension = question.span, DIMENSIONS[question.chosen.get("by", "team")]
    interval = question.chosen.get("interval", period.suitable_interval)
    pair = None if question.all_time else like_with_like(period, question.today)
    column, asked = dimension.column, Period(question.first, question.end)
    unseen = bool(pair and coverage.gaps(pair[1].first))
    with snapshot():  # some figures are one reading less another
        spent = _read(question, column, asked, monthly=interval == "month")
        before = _read(question, column, pair[1], undated=True) if pair else []
        # Nothing on record from before we were watching is unknown, not zero.
        compared, previous = pair if pair and (before or not unseen) else (None, None)
        # The days that are not compared are the last few, so they are read and taken off.
        rest = Period(compared.end, asked.end) if compared else None
        if rest and interval == "month":
            later = _read(question, column, rest, undated=True)
        else:
            later = [line for line in spent if rest and line[0] in rest]
    group_of, whole = cache(dimension.grouper()), Figures(Group("", "Total"))
    groups: dict[Group, Figures] = {}

    def figures_for(value: Any) -> tuple[Figures, Figures]:
        if (group := group_of(value)) not in groups:
            groups[group] = Figures(group)
        return groups[group], whole

    days = {day for day, *_ in spent}
    bars = {day: around(day, interval).within(asked) for day in days}
    for day, value, total in spent:
        for figures in figures_for(value):
            figures.total += total
            figures.over_time[bars[day]] += total
    if compared:
        for _, value, total in later:
            for figures in figures_for(value):
                figures.compared -= total.micros
        for figures in (whole, *groups.values()):
            figures.compared += figures.total.micros
    for _, value, total in before:
        for figures in figures_for(value):
            figures.previous += total.micros
    ranked = sorted(groups.values(), key=lambda f: (-f.total.micros, -f.previous, f.group))
    periods = (compared, previous, unseen)
    return Exploration(period, interval, dimension, *periods, whole, ranked, question.now)


def _read(
    question: Question, column: str, span: Period, **how: Any
) -> list[tuple[date, Any, Total]]:
    """Each line's first day within the span, its value in the column, and its total."""
    if column == "run" and question.is_summarised:
        # Most of the ledger has no run, and that part is the summaries less the runs.
        found = question.totals(column, during=span, also=~Q(run=""), **how)
        rest = defaultdict(Total, question.totals(during=span, **how))
        for (day, _, billed), total in found.items():
            rest[day, billed] += -total
        found |= {(day, "", billed): t for (day, billed), t in rest.items() if t != Total()}
    else:
        found = question.totals(column, during=span, **how)
    return [(max(day, span.first), value, total) for (day, value, _), total in found.items()]


def in_order(over_time: dict[Period, Total]) -> list[tuple[Period, Total]]:
    return sorted(over_time.items(), key=lambda bar: bar[0].first)


def download(kind: str, found: Exploration, question: Question) -> HttpResponse:
    """Exact to the micro-dollar, so that each column sums to its total."""
    label, amounts = found.dimension.label, ["Cost (USD)", "Billed (USD)", "Estimated (USD)"]

    def split(total: Total) -> list[Decimal]:
        return [to_dollars(micros) for micros in (total.micros, total.billed, total.estimated)]

    def comparison(figures: Figures) -> list[Decimal | None]:
        changes = (figures.compared, figures.previous, figures.change)
        return [*map(to_dollars, changes), figures.change_percent] if found.previous else []

    headings = [label, *amounts, "Unpriced hours"]
    if found.previous:
        headings += [f"{found.compared} (USD)", f"{found.previous} (USD)"]
        headings += ["Change (USD)", "Change (%)"]
    groups = (
        [f.group.name, *split(f.total), hours(f.total.unpriced_seconds), *comparison(f)]
        for f in found.groups
    )
    over_time: Iterator[list[Cell]] = (
        [bar.first, bar.last, figures.group.name, *split(total)]
        for figures in found.groups
        for bar, total in in_order(figures.over_time)
    )
    about = [("Period (UTC)", str(found.period)), *question.filters.items()]
    if found.previous and found.previous_partly_watched:
        about.append(("Warning", f"Only part of {found.previous} was watched."))
    tables = [
        Sheet("Groups", headings, groups),
        Sheet("Over time", ["From", "To", label, *amounts], over_time),
        Sheet("About", ["Fact", "Value"], about),
    ]
    return sheets.download(kind, f"spend {found.period.slug} by {label}", tables)
