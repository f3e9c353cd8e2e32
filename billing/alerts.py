"""Budget alerts: raised once for each budget, month, amount and threshold or forecast."""

from collections.abc import Iterator
from datetime import datetime
from decimal import Decimal

from django.conf import settings
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from billing import budgets, spend
from billing.budgets import Standing
from billing.models import AlertKind, BudgetAlert
from core import attention, live, locks, mail, webhooks
from core.models import Mail
from core.money import format_usd
from core.periods import month_of

_DRIVERS_SHOWN = 3
_WHOLE = Decimal(100)


def check(now: datetime) -> None:
    """Only the current month is checked, so filling in a past one sends nothing."""
    month = month_of(now)
    of_month = BudgetAlert.objects.filter(month=month)
    raised = set(of_month.values_list("budget", "amount", "kind", "threshold"))
    for standing in budgets.standings(month, now):
        key, reached = (standing.budget.pk, standing.amount), standing.thresholds_reached
        if any((*key, AlertKind.SPEND, percent) not in raised for percent in reached):
            _raise(standing, AlertKind.SPEND, reached)
        # In this order, because only the last reads more from the database.
        if (
            standing.budget.forecast_alert
            and (*key, AlertKind.FORECAST, _WHOLE) not in raised
            and max(reached, default=0) < _WHOLE  # or it would foretell what has been told
            and standing.forecast > standing.amount
        ):
            _raise(standing, AlertKind.FORECAST, [_WHOLE])


@transaction.atomic
def _raise(standing: Standing, kind: AlertKind, thresholds: list[Decimal]) -> None:
    # The unique constraint is the guarantee. The lock keeps a loser from failing on it.
    locks.hold_until_commit("budget alerts")
    key = {"budget": standing.budget, "month": standing.month, "amount": standing.amount}
    key["kind"] = kind
    raised = set(BudgetAlert.objects.filter(**key).values_list("threshold", flat=True))
    if not (new := [percent for percent in thresholds if percent not in raised]):
        return
    headline, detail = _headline(standing, max(new)), _figures(standing)
    if kind == AlertKind.FORECAST:
        headline = f"{standing.budget} is forecast to pass its {standing.month:%B} budget"
        detail = f"{detail} {_prospect(standing)}"
    shared_mail = _queue_mail(standing, headline) if standing.budget.emails else None
    figures = {"spent": standing.spent, "forecast": standing.forecast}
    BudgetAlert.objects.bulk_create(
        BudgetAlert(**key, **figures, threshold=percent, mail=shared_mail) for percent in new
    )
    webhooks.queue(headline, detail, standing.budget.get_absolute_url())
    live.publish("alerts")


def _headline(standing: Standing, threshold: Decimal) -> str:
    percent = f"{threshold.normalize():f}"
    return f"{standing.budget} has reached {percent}% of its {standing.month:%B} budget"


def _figures(standing: Standing) -> str:
    return f"{format_usd(standing.spent)} of {format_usd(standing.amount)} is spent."


def _prospect(standing: Standing) -> str:
    when = standing.runs_out_at
    runs_out = f", and the budget to run out on {when.day} {when:%B}" if when else ""
    return f"The month is forecast to end at {format_usd(standing.forecast)}{runs_out}."


def _queue_mail(standing: Standing, headline: str) -> Mail:
    budget = standing.budget
    page = settings.GPULEDGER_URL + budget.get_absolute_url()
    return mail.queue(
        to=budget.emails,
        subject=headline,
        template="budget_alert",
        context={
            "standing": standing,
            "drivers": _drivers(standing),
            "link": f"{page}?month={standing.month:%Y-%m}",
        },
    )


def _drivers(standing: Standing) -> dict[str, list[tuple[str, spend.Total]]]:
    scope = budgets.scope_of(standing.budget)
    spent = spend.in_month(standing.month, standing.now, by=spend.BY_GROUPINGS, where=Q(**scope))
    return {
        title: [(name, part.total) for name, part in spent.named_parts(key).items()][
            :_DRIVERS_SHOWN
        ]
        for key, title in spend.GROUPINGS.items()
        if not getattr(standing.budget, key, None)
    }


def budgets_in_trouble() -> Iterator[attention.Item]:
    now = timezone.now()
    for standing in budgets.standings(month_of(now), now):
        if standing.level != "fine":
            yield attention.Item(
                f"budget:{standing.budget.pk}",
                f"{standing.budget} is at {int(standing.percent_used)}% of its budget",
                _figures(standing),
                standing.budget.get_absolute_url(),
                urgent=standing.level == "over",
                hourly_micros=standing.total.hourly,
                notify_after=None,
            )
