"""Putting billed lines into the ledger, a day at a time.

A posting is staged out of sight, and `ledger.switch` puts any number of them in force at once.
"""

import time
from collections import Counter
from collections.abc import Collection
from dataclasses import fields
from datetime import date, timedelta
from fractions import Fraction
from functools import cache
from operator import attrgetter
from typing import Any

from django.db import transaction
from django.db.models import F, QuerySet
from django.utils import timezone

from billing import ledger
from billing.bills import matching
from billing.bills.variances import Difference, Estimate, Line
from billing.metering.rules import MINIMUM_SECONDS, Payer
from billing.models import (
    Bill,
    BillAccount,
    BillAssignment,
    BillChunk,
    BillLine,
    BillPeriod,
    LedgerRow,
    Posting,
    Variance,
)
from core import bulk, teams
from core.periods import days, midnight
from core.wakeups import wake
from fleet.models import Assignment, Discount, RunningInterval
from fleet.models.instances import PriceSource

_WORK_FOR_S = 20
_LINES_A_DELETE = 5000
_DIFFERENCE = [field.name for field in fields(Difference)]


def live_periods() -> set[int]:
    return set(BillPeriod.objects.filter(live=True).values_list("pk", flat=True))


def days_of(periods: Collection[int]) -> list[date]:
    """Those that they cover or have lines on. Today is never complete."""
    lines = BillLine.objects.filter(period__in=periods)
    found = set(lines.values_list("day", flat=True).distinct())
    covers = BillAccount.objects.filter(period__in=periods).exclude(through=None)
    for first, through in covers.order_by().values_list("first_day", "through").distinct():
        assert through
        found.update(days(first, through + timedelta(1)))
    return sorted(day for day in found if day < timezone.now().date())


def stage(day: date, periods: Collection[int], bill: Bill | None = None) -> Posting:
    """What the day would hold if these periods were the live ones."""
    with transaction.atomic():
        # From here on, whatever changes the day's estimates marks this posting stale.
        ledger.lock()
        posting = Posting.objects.create(day=day, staged_for=bill)
    matched = matching.match(_load(day, periods))
    posting.accounts = matched.accounts
    billed = {"billed": True, "counts": False, "price_source": PriceSource.BILLED.value}
    with transaction.atomic():
        posting.save(update_fields=["accounts"])
        shared: dict[str, Any] = {
            "posting_id": posting.pk,
            "day": day,
            "price_as_of": day,
            **billed,
        }
        bulk.insert(LedgerRow, matching.Billed._fields, matched.rows, **shared)
        differences = map(attrgetter(*_DIFFERENCE), matched.differences)
        bulk.insert(Variance, _DIFFERENCE, differences, posting_id=posting.pk)
    return posting


def _load(day: date, periods: Collection[int]) -> matching.Day:
    rows = LedgerRow.every.filter(ledger.COVERABLE, day=day).exclude(account="")
    # Not by id, which changes with each metering and would move a remainder's micro-dollar.
    rows = rows.order_by("instance", "volume_id", "stopped", "run", "team", "purpose", "owner")
    covers = BillAccount.objects.filter(period__in=periods, first_day__lte=day, through__gte=day)
    assignments = list(BillAssignment.objects.filter(since__lte=day))
    lines = BillLine.objects.filter(period__in=periods, day=day).order_by("id")
    owners = _owners(day, lines)
    team_named, purpose_named = cache(teams.team_named), cache(teams.purpose_named)

    def payer_of(line: Line) -> Payer:
        team, purpose, owner = team_named(line.team), purpose_named(line.purpose), line.owner
        if not team and (known := owners.get(line.resource)) and known.team_id:
            return known
        for rule in () if team else assignments:
            if (rule.account, rule.instance_type) == (line.account, line.instance_type):
                return Payer(rule.team_id, rule.purpose or purpose, rule.owner or owner)
        return Payer(team.pk if team else None, purpose, owner)

    estimates = rows.annotate(provider_id=F("instance__provider_id"))
    return matching.Day(
        lines=list(map(Line._make, lines.values_list(*Line._fields))),
        estimates=list(map(Estimate._make, estimates.values_list(*Estimate._fields))),
        ran=_seconds_run(day),
        discounts=_discounts(day),
        covering=dict(covers.values_list("account", "period")),
        payer_of=payer_of,
    )


def _owners(day: date, lines: QuerySet[BillLine]) -> dict[str, Payer]:
    """By the cloud's id. A machine that we know can be billed for a day when we did not see it."""
    begun = Assignment.objects.filter(
        since__lt=midnight(day + timedelta(1)), instance__provider_id__in=lines.values("resource")
    )
    payers = begun.order_by("id").values_list("instance__provider_id", "team", "purpose", "owner")
    return {resource: Payer(team, purpose, owner) for resource, team, purpose, owner in payers}


def _discounts(day: date) -> dict[str, Fraction]:
    begun = Discount.objects.filter(starts_at__lt=midnight(day + timedelta(1))).order_by("id")
    terms = begun.values_list("account__aws_account_id", "percent")
    return {account: Fraction(percent) / 100 for account, percent in terms}


def _seconds_run(day: date) -> Counter[int]:
    first, end = midnight(day), midnight(day + timedelta(1))
    intervals = RunningInterval.objects.filter(started_at__lt=end).exclude(ended_at__lte=first)
    ran = Counter[int]()
    for instance, start, stop in intervals.values_list("instance", "started_at", "ended_at"):
        stop = max(stop or end, start + timedelta(seconds=MINIMUM_SECONDS))
        ran[instance] += round((min(stop, end) - max(start, first)).total_seconds())
    return ran


def catch_up() -> None:
    """Split again what a late fact has changed, and clear away what is no longer in force."""
    deadline = time.monotonic() + _WORK_FOR_S
    stale = Posting.objects.filter(live=True, stale=True).order_by("-day")
    while day := stale.values_list("day", flat=True).first():
        with transaction.atomic():
            ledger.lock()
            ledger.switch([stage(day, live_periods())])
        if time.monotonic() > deadline:
            wake("billing.post_bills")
            break
    _clear_away()


def _clear_away() -> None:
    importing = Bill.objects.filter(status=Bill.Status.IMPORTING)
    for posting in Posting.objects.filter(live=False).exclude(staged_for__in=importing):
        posting.delete()
    over = BillChunk.objects.filter(bill__due_at=None)
    for pk in list(over.values_list("pk", flat=True)):
        BillChunk.objects.filter(pk=pk).delete()
    drop_lines(BillPeriod.objects.filter(live=False).exclude(bill__in=importing))


def drop_lines(periods: QuerySet[BillPeriod]) -> None:
    lines = BillLine.objects.filter(period__in=periods)
    while some := list(lines.values_list("pk", flat=True)[:_LINES_A_DELETE]):
        BillLine.objects.filter(pk__in=some).delete()
