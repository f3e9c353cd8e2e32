"""Monthly budgets, and where each stands."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, datetime
from decimal import ROUND_DOWN, Decimal
from functools import cached_property
from typing import Any

from django.core.exceptions import ValidationError
from django.db import transaction

from billing import spend
from billing.forecast import Forecast, Point
from billing.models import Budget
from billing.models.budgets import parse_threshold
from billing.outlook import Outlook
from core import audit, live, teams
from core.money import cost_between, to_dollars, to_micros
from core.periods import from_seconds, midnight, month_of, next_month, this_month, to_seconds
from core.wakeups import wake
from fleet import admission


@dataclass(frozen=True)
class Standing:
    budget: Budget
    month: date
    amount: Decimal
    total: spend.Total
    now: datetime
    outlook: Outlook

    @property
    def spent(self) -> Decimal:
        return self.total.dollars

    @property
    def remaining(self) -> Decimal:
        return self.amount - self.spent

    @property
    def percent_used(self) -> Decimal:
        # Rounded down, so that it never reads 80 before the 80% alert is due.
        return (self.spent * 100 / self.amount).quantize(Decimal("0.01"), ROUND_DOWN)

    @property
    def thresholds_reached(self) -> list[Decimal]:
        thresholds = map(parse_threshold, self.budget.thresholds)
        return [percent for percent in thresholds if self.spent * 100 >= self.amount * percent]

    @property
    def is_current(self) -> bool:
        return self.month == month_of(self.now)

    @cached_property
    def ahead(self) -> Forecast:
        """Another month has nothing ahead of it."""
        spent = self.total.micros
        if not self.is_current:
            return Forecast([Point(to_seconds(self.now), spent, spent, spent)])
        return self.outlook.forecast(scope_of(self.budget), spent)

    @property
    def forecast(self) -> Decimal:
        return to_dollars(self.ahead.end.expected)

    @property
    def forecast_low(self) -> Decimal:
        return to_dollars(self.ahead.end.low)

    @property
    def forecast_high(self) -> Decimal:
        return to_dollars(self.ahead.end.high)

    @property
    def runs_out_at(self) -> datetime | None:
        """When the forecast passes the amount, if that is still to come in the month."""
        second = self.ahead.reaches(to_micros(self.amount))
        return None if second is None else from_seconds(second)

    @cached_property
    def committed(self) -> Decimal:
        """What running machines and admitted work will still cost this month."""
        return to_dollars(self.outlook.committed(scope_of(self.budget)) if self.is_current else 0)

    @property
    def free(self) -> Decimal:
        return self.remaining - self.committed

    @property
    def level(self) -> str:
        if self.spent >= self.amount:
            return "over"
        return "warning" if self.thresholds_reached else "fine"


def month_end_at_this_rate(total: spend.Total, month: date, now: datetime) -> Decimal:
    end = to_seconds(midnight(next_month(month)))
    return to_dollars(total.micros + cost_between(total.hourly, to_seconds(now), end))


def scope_of(budget: Budget) -> dict[str, Any]:
    """The ledger dimensions that a budget covers."""
    scope = {"team_id": budget.team_id, "purpose": budget.purpose}
    return {dimension: value for dimension, value in scope.items() if value}


def standings(
    month: date,
    now: datetime,
    budgets: Iterable[Budget] | None = None,
    spent: spend.Spend | None = None,
    outlook: Outlook | None = None,
) -> list[Standing]:
    """For the budgets that existed in the month. `spent` must be grouped by team and purpose.

    Nothing is read for a forecast until one is asked for.
    """
    if budgets is None:
        budgets = Budget.objects.select_related("team").prefetch_related("amounts")
    amounts = [(budget, amount) for budget in budgets if (amount := budget.amount_in(month))]
    if not amounts:
        return []
    spent = (spent or spend.in_month(month, now, by=("team_id", "purpose"))).merged(
        "team_id", "purpose"
    )
    outlook = outlook or Outlook(now)
    return [
        Standing(budget, month, amount, spent.where(**scope_of(budget)).total, now, outlook)
        for budget, amount in amounts
    ]


def organisation_standing(found: Iterable[Standing]) -> Standing | None:
    """Of several budgets for the whole organisation, the tightest."""
    whole = [standing for standing in found if not scope_of(standing.budget)]
    return min(whole, key=lambda standing: standing.amount, default=None)


@transaction.atomic
def save_budget(budget: Budget, *, actor: audit.Actor) -> None:
    budget.clean_fields(exclude=["ended_month"])
    if budget.purpose.strip() and not teams.tidy(budget.purpose):
        raise ValidationError({"purpose": "A budget cannot cover only what has no purpose."})
    budget.purpose = teams.purpose_named(budget.purpose)
    budget.emails = list({address.lower(): address for address in budget.emails}.values())
    percents = sorted(set(map(parse_threshold, budget.thresholds)))
    budget.thresholds = [int(p) if p == int(p) else float(p) for p in percents]
    audit.save(budget, actor=actor)
    budget.amounts.update_or_create(month=this_month(), defaults={"amount": budget.amount})
    wake("billing.meter")
    admission.reconsider()
    live.publish("spend")


@transaction.atomic
def end_budget(budget: Budget, *, actor: audit.Actor) -> None:
    """It is gone from this month on. Its past months and alerts stay."""
    if Budget.objects.current().filter(pk=budget.pk).update(ended_month=this_month()):
        audit.record(actor, "ended", budget)
        admission.reconsider()
        live.publish("spend")
