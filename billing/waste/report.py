"""A month's waste as a query string selects it, for the page and the API alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import cached_property
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.utils import timezone

from billing.models import Kind
from billing.reports.dimensions import NONE
from billing.selection import month_or_this, one_of
from billing.waste import efficiency, findings, lines
from billing.waste.episodes import WasteKind
from billing.waste.findings import Finding, Key
from billing.waste.lines import Line
from billing.waste.present import Present
from core.models import Team
from core.models.organisation import UNASSIGNED, name_key
from core.money import to_dollars
from core.periods import next_month
from fleet.models import Instance

_MOST_REASONS = 3
_PAYER = ("team", "purpose", "owner")


class Filters(forms.Form):
    month = forms.CharField(required=False, help_text="YYYY-MM. Default: this month, in UTC.")
    kind = one_of(WasteKind.values)
    team = forms.CharField(required=False, help_text="A name, or Unassigned.")
    purpose = forms.CharField(required=False, help_text="A name, or Unassigned.")
    owner = forms.CharField(required=False, help_text=f"A name, or `{NONE}`.")
    ongoing = forms.BooleanField(required=False, help_text="Only what still costs money now.")


@dataclass(frozen=True)
class Item:
    """A finding as people see it."""

    kind: WasteKind
    run: str
    instances: Sequence[Instance]
    team: str | None
    purpose: str
    owner: str
    cost: Decimal
    hourly_cost: Decimal
    first_day: date
    last_day: date
    reason: str
    evidence: dict[str, Any]
    """The ledger's filters for the rows that it is part of."""

    @property
    def ongoing(self) -> bool:
        return self.hourly_cost > 0

    @property
    def about_run(self) -> bool:
        return "instance" not in self.evidence and bool(self.run)


class Report:
    def __init__(self, query: Any) -> None:
        if not (filters := Filters(query)).is_valid():
            raise ValidationError(filters.errors.as_data())
        self.chosen = {name: value for name, value in filters.cleaned_data.items() if value}
        self.month, self.now = month_or_this(self.chosen.get("month")), timezone.now()
        self._teams: dict[int | None, str] = dict(Team.objects.values_list("id", "name"))
        self._spent = lines.read(self.month, next_month(self.month), self.now)
        self.present = Present(self.now)
        self.every = findings.of_month(self.month, self._spent, self.present, self.now)
        self.findings = [finding for finding in self.every if self._is_chosen(finding)]

    @property
    def micros(self) -> int:
        return sum(finding.micros for finding in self.findings)

    @property
    def hourly(self) -> int:
        return sum(finding.hourly for finding in self.findings)

    @cached_property
    def spend(self) -> int:
        """All that the chosen team, purpose and owner spent."""
        return sum(self._spent[line].micros for line in self._lines)

    @property
    def unpriced_seconds(self) -> int:
        return sum(self._spent[line].unpriced_seconds for line in self._lines)

    @property
    def percent(self) -> float | None:
        return round(100 * self.micros / self.spend, 1) if self.spend > 0 else None

    @cached_property
    def efficiency(self) -> efficiency.Efficiency:
        return efficiency.of(self._lines, self._spent, self.month, self.now)

    def by(self, grouping: str) -> dict[str, int]:
        """By `kind`, `team` or `owner`, largest first. Every kind is there, even at zero."""
        sums = Counter(dict.fromkeys(WasteKind.values, 0) if grouping == "kind" else {})
        for finding in self.findings:
            key = finding.key
            sums[key.kind.value if grouping == "kind" else self._name(key, grouping)] += (
                finding.micros
            )
        return dict(sums.most_common())

    def items(self, shown: Sequence[Finding]) -> list[Item]:
        machines = Instance.objects.in_bulk({pk for f in shown for pk in f.by_instance})
        return [
            Item(
                kind=finding.key.kind,
                run=finding.key.run,
                instances=[machines[pk] for pk, _ in finding.by_instance.most_common()],
                team=self._teams.get(finding.key.team_id),
                purpose=finding.key.purpose,
                owner=finding.key.owner,
                cost=to_dollars(finding.micros),
                hourly_cost=to_dollars(finding.hourly),
                first_day=min(finding.by_day),
                last_day=max(finding.by_day),
                reason=_in_brief(list(finding.reasons)),
                evidence=self._evidence(finding.key),
            )
            for finding in shown
        ]

    def _evidence(self, key: Key) -> dict[str, Any]:
        query: dict[str, Any] = {
            "month": f"{self.month:%Y-%m}",
            "instance": key.instance,
            "run": key.run or NONE,
        }
        query |= {name: self._name(key, name) for name in _PAYER}
        if key.kind in (WasteKind.UNHELD, WasteKind.HELD_IDLE):
            query |= {"kind": Kind.COMPUTE.value, "activity": "idle"}
            query |= {"no_instance": "true" if not key.instance and not key.run else ""}
        elif key.kind == WasteKind.STOPPED_DISK:
            query |= {"kind": Kind.DISK.value}
        return {name: value for name, value in query.items() if value}

    @cached_property
    def _lines(self) -> list[Line]:
        if not self.chosen.keys() & {*_PAYER}:
            return list(self._spent)
        # There are far fewer payers than lines.
        examples = {(line.team_id, line.purpose, line.owner): line for line in self._spent}
        theirs = {payer for payer, line in examples.items() if self._is_theirs(line)}
        return [line for line in self._spent if (line.team_id, line.purpose, line.owner) in theirs]

    def _is_chosen(self, finding: Finding) -> bool:
        return (
            self.chosen.get("kind") in (None, finding.key.kind)
            and ("ongoing" not in self.chosen or finding.hourly > 0)
            and self._is_theirs(finding.key)
        )

    def _is_theirs(self, payer: Key | Line) -> bool:
        if self.chosen.get("owner") not in (None, self._name(payer, "owner")):
            return False
        return all(
            name_key(self._name(payer, grouping)) == name_key(self.chosen[grouping])
            for grouping in self.chosen.keys() & {"team", "purpose"}
        )

    def _name(self, payer: Key | Line, grouping: str) -> str:
        name = self._teams.get(payer.team_id) if grouping == "team" else getattr(payer, grouping)
        return name or (NONE if grouping == "owner" else UNASSIGNED)


def _in_brief(reasons: Sequence[str]) -> str:
    more = len(reasons[_MOST_REASONS:])
    return " ".join(reasons[:_MOST_REASONS]) + (f" And {more:,} more." if more else "")
