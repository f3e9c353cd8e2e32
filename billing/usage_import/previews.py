"""What importing a sheet would do. Nothing here writes."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Decimal
from functools import partial
from typing import Any

from django.core.exceptions import ValidationError
from django.utils import timezone

from billing import entries
from billing.models import UsageEntry
from billing.tables import dates, numbers
from billing.tables.conventions import Ambiguous
from billing.tables.text import BadCell, Typed, Uncalculated, shown
from billing.usage_import.sheet import Cell, Row, Sheet
from core import teams
from core.models import Purpose, Team
from core.models.organisation import UNASSIGNED, name_key
from core.money import MAX_DOLLARS, format_usd, to_dollars

MOST_DAYS = 20_000
"""That the new entries span together. Each is a ledger row, and all are written at once."""
_CHOICES = {"hours": "decimal_mark", "cost_per_hour": "decimal_mark", "ended_at": "date_order"}


@dataclass(frozen=True)
class Problem:
    row: int | None
    column: str
    message: str


@dataclass(frozen=True)
class Understood:
    row: int
    entry: UsageEntry
    already_imported: bool

    @property
    def end_of(self) -> date | None:
        """The day, if it ends at midnight, which would otherwise read as the day after."""
        ended = self.entry.ended_at
        return ended.date() - timedelta(days=1) if ended.time() == time() else None


@dataclass(frozen=True)
class Total:
    month: date
    team: str
    cost: Decimal


@dataclass
class Preview:
    sheet: Sheet
    rows: list[Understood] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    undecided: set[str] = field(default_factory=set)
    """The choices that would settle some problems: `date_order` and `decimal_mark`."""
    new_purposes: list[str] = field(default_factory=list)
    totals: list[Total] = field(default_factory=list)
    """Of the new entries."""

    @property
    def new(self) -> list[UsageEntry]:
        return [row.entry for row in self.rows if not row.already_imported]

    @property
    def already_imported(self) -> int:
        return len(self.rows) - len(self.new)

    @property
    def cost(self) -> Decimal:
        return sum((total.cost for total in self.totals), Decimal(0))


def preview(sheet: Sheet, *, date_order: str = "", decimal_mark: str = "") -> Preview:
    result = Preview(sheet)
    reader = _RowReader(result, date_order, decimal_mark)
    read = [(row.number, entry) for row in sheet.rows if (entry := reader.entry(row))]
    keys = [entry.import_key for _, entry in read]
    known = set(UsageEntry.objects.filter(import_key__in=keys).values_list("import_key", flat=True))
    result.rows = [Understood(row, entry, entry.import_key in known) for row, entry in read]

    spellings = dict(Purpose.objects.values_list("key", "name"))
    for entry in result.new:
        if name := teams.tidy(entry.purpose):
            if name_key(name) not in spellings:
                result.new_purposes.append(name)
            entry.purpose = spellings.setdefault(name_key(name), name)

    if sum(int(entry.hours / 24) + 1 for entry in result.new) > MOST_DAYS:
        cause = (
            f"Together the rows span more than {MOST_DAYS:,} days, which is the limit. Split it."
        )
        result.problems.insert(0, Problem(None, "", cause))
        return result
    micros: dict[tuple[date, str], int] = defaultdict(int)
    for entry in result.new:
        for day, _, cost in entries.days_of(entry):
            micros[day.replace(day=1), entry.team.name if entry.team else UNASSIGNED] += cost
    result.totals = [Total(*group, to_dollars(cost)) for group, cost in sorted(micros.items())]
    if result.cost > MAX_DOLLARS:
        cause = f"Together the rows cost more than the limit of {format_usd(MAX_DOLLARS)}."
        result.problems.insert(0, Problem(None, "", cause))
    return result


class _RowReader:
    def __init__(self, result: Preview, date_order: str, decimal_mark: str) -> None:
        self._result, sheet = result, result.sheet
        self._teams = {team.key: team for team in Team.objects.all()}
        self._seen: Counter[str] = Counter()
        self._dates = dates.convention(date_order)
        self._numbers = numbers.convention(point_is_usual=sheet.point_is_usual, chosen=decimal_mark)
        for row in sheet.rows:
            self._dates.observe(row.cells["ended_at"].text)
            for cell in (row.cells["hours"], row.cells["cost_per_hour"]):
                self._numbers.observe(_text(cell))
        self._readers: Mapping[str, Callable[[str], Any]] = {
            "gpu_type": str,
            "hours": self._hours,
            "cost_per_hour": self._number,
            "purpose": str,
            "team": self._team,
            "ended_at": self._end,
        }

    def entry(self, row: Row) -> UsageEntry | None:
        """None if the row has problems, which are all noted."""
        if row.fault:
            self._result.problems.append(Problem(row.number, "", row.fault))
            return None
        values, causes = {}, {}
        for name, cell in row.cells.items():
            try:
                if cell.uncalculated:
                    raise BadCell(Uncalculated.CAUSE)
                if not cell.text and name != "team":
                    raise BadCell("needs a value.")
                values[name] = self._readers[name](_text(cell))
            except Ambiguous as error:
                self._result.undecided.add(_CHOICES[name])
                causes[name] = f"{error} Choose the {_CHOICES[name].replace('_', ' ')}."
            except BadCell as error:
                causes[name] = str(error)
        entry = UsageEntry(**values)
        if "ended_at" in values and not dates.has_time(row.cells["ended_at"].text):
            entry.ended_at = _end_of(entry.ended_at)
        for check in (partial(entry.clean_fields, exclude=["team", *causes]), entry.clean):
            try:
                check()
            except ValidationError as error:
                causes |= {n: f"is not allowed. {m[0]}" for n, m in error.message_dict.items()}
        self._result.problems += [
            Problem(
                row.number, self._result.sheet.columns[name], f"{shown(cell.text)} {causes[name]}"
            )
            for name, cell in row.cells.items()
            if name in causes
        ]
        if causes:
            return None
        entry.import_key = self._key(entry, values["ended_at"])
        return entry

    def _key(self, entry: UsageEntry, ended: datetime) -> str:
        """The same for a row however it is spelled. A file's second such row has another."""
        names = name_key(entry.gpu_type), name_key(entry.purpose), entry.team_id
        content = repr((*names, f"{entry.hours:f}", f"{entry.cost_per_hour:f}", ended.isoformat()))
        self._seen[content] += 1
        return hashlib.sha256(f"{content}{self._seen[content]}".encode()).hexdigest()

    def _number(self, text: str) -> Decimal:
        return _to_six_places(self._numbers.read(text))

    def _hours(self, text: str) -> Decimal:
        if match := re.fullmatch(r"(\d{1,6}):([0-5]\d)(?::([0-5]\d))?", text):
            hours, minutes, seconds = map(int, match.groups("0"))
            return _to_six_places(Decimal(hours * 3600 + minutes * 60 + seconds) / 3600)
        if "$" in text:
            raise BadCell("is money, not hours.")
        return self._number(text)

    def _team(self, text: str) -> Team | None:
        if not teams.tidy(text):
            return None
        if name_key(text) not in self._teams:
            raise BadCell("is not a team. Create it first, or leave the cell empty.")
        return self._teams[name_key(text)]

    def _end(self, text: str) -> datetime:
        return self._dates.read(text).astimezone(UTC)


def _text(cell: Cell) -> str:
    return Typed(cell.text) if cell.typed else cell.text


def _to_six_places(value: Decimal) -> Decimal:
    if value and value.adjusted() > 10:
        raise BadCell("is too large.")
    rounded = value.quantize(Decimal("0.000001"), ROUND_HALF_UP)
    if value and not rounded:
        raise BadCell("is too small: six decimal places are kept.")
    return rounded if rounded else abs(rounded)


def _end_of(day: datetime) -> datetime:
    """Usage that is dated with no time belongs to that day, not to the one before."""
    return max(day, min(day + timedelta(days=1), timezone.now()))
