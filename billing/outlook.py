"""Reading what the forecast goes by. One reading serves any number of budgets."""

from collections import Counter
from collections.abc import Mapping
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from django.db.models import Min, Q, Sum

from billing import commitments, forecast
from billing.forecast import Flow
from billing.ledger import MICROS
from billing.models import DailySpend, Kind, LedgerRow
from billing.spend import COVERED
from core.models import Organisation
from core.periods import DAY, EPOCH, midnight, month_of, next_month, to_seconds
from fleet.models import RegionSync, RunningInterval

Scope = Mapping[str, Any]


class Outlook:
    """For the month that `now` is in. Each query is made when it is first needed, and once."""

    def __init__(self, now: datetime) -> None:
        self.now = now
        self.second, self.end = to_seconds(now), to_seconds(midnight(next_month(month_of(now))))
        self._first_day = now.date() - timedelta(forecast.HISTORY_DAYS)

    def committed(self, scope: Scope) -> int:
        flows = commitments.within(self._flows, scope)
        return max(0, forecast.still_to_cost(flows, self.second, self.end))

    def forecast(self, scope: Scope, spent: int) -> forecast.Forecast:
        by_kind: dict[str, Counter[int]] = {Kind.COMPUTE: Counter(), Kind.ENTERED: Counter()}
        team_id, purpose = scope.get("team_id"), scope.get("purpose")
        for day, kind, its_team_id, its_purpose, micros in self._days:
            if team_id in (None, its_team_id) and purpose in (None, its_purpose):
                by_kind[kind][day] += micros
        past = forecast.past_of(
            self.second // DAY,
            self._first_watched,
            by_kind[Kind.COMPUTE],
            by_kind[Kind.ENTERED],
            commitments.within(self._stretches, scope),
        )
        flows = commitments.within(self._flows, scope)
        return forecast.predict(self.second, self.end, spent, flows, past)

    @cached_property
    def _flows(self) -> list[Flow]:
        return commitments.read(self.now)

    @cached_property
    def _days(self) -> list[tuple[int, str, int | None, str, int]]:
        """Opening balances say nothing of any day, and disks are counted as they stand now.

        Machines go by our estimates, as their rates do. What only a bill knows of may be a one-off
        fee, so like entered usage it counts only as far as it is a habit.
        """
        recent = Q(day__gte=self._first_day, day__lt=self.now.date())
        recent &= Q(kind__in=[Kind.COMPUTE, Kind.ENTERED])
        unseen = Q(billed=True, counts=True, instance=None)
        estimated, beside = (
            rows.filter(recent).values_list("day", "kind", "billed", "team", "purpose")
            for rows in (
                DailySpend.objects.filter(billed=False),
                LedgerRow.every.filter(COVERED | unseen),
            )
        )
        sums = estimated.annotate(micros=Sum(MICROS)).union(
            beside.annotate(micros=Sum(MICROS)), all=True
        )
        return [
            (
                (day - EPOCH.date()).days,
                Kind.ENTERED if billed else kind,
                team_id,
                purpose,
                int(micros),
            )
            for day, kind, billed, team_id, purpose, micros in sums
        ]

    @cached_property
    def _stretches(self) -> list[Flow]:
        unplanned = Q(instance__attempt=None) | Q(
            instance__attempt__launch__run="", instance__attempt__launch__ends_at=None
        )
        recent = Q(ended_at=None) | Q(ended_at__gt=midnight(self._first_day))
        rows = RunningInterval.objects.filter(
            unplanned, recent, started_at__lt=midnight(self.now.date())
        )
        payer = ("instance__team", "instance__purpose")
        return [
            Flow(hourly or 0, to_seconds(start), end and to_seconds(end), team_id, purpose)
            for hourly, start, end, team_id, purpose in rows.order_by().values_list(
                "instance__cost__hourly_micros", "started_at", "ended_at", *payer
            )
        ]

    @cached_property
    def _first_watched(self) -> int:
        """The first whole day. An earlier one lacks the machines that were gone by then."""
        installed = Organisation.get().watching_since
        connected = RegionSync.objects.aggregate(at=Min("first_synced_at"))["at"]
        return -(-to_seconds(max(installed, connected or installed)) // DAY)
