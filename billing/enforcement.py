"""Holding back a request that an enforced budget has no room for."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any

from django.utils import timezone

from billing import budgets, holds
from billing.budgets import Standing
from billing.models import Budget, Hold, HoldStatus
from core import live, locks
from core.models.organisation import name_key
from core.money import format_usd, to_dollars, to_micros
from core.periods import HOUR, midnight, month_of, next_month, to_seconds
from fleet.admission import HELD, Ask, RequestKind, Room, Verdict

# Prices move while finance thinks. Beyond this, it is no longer the request that was approved.
_APPROVAL_STRETCHES_TO = Decimal("1.25")


def expected_cost(ask: Ask, start: datetime) -> int | None:
    """Up to the end of the month in which it starts."""
    if ask.hourly_micros is None:
        return None
    left = to_seconds(midnight(next_month(month_of(start)))) - to_seconds(start)
    seconds = left if ask.seconds is None else max(0, min(ask.seconds, left))
    cost = ask.hourly_micros * seconds // HOUR
    return cost if ask.most_micros is None else min(cost, ask.most_micros)


def charge(ask: Ask, cost: int | None, scope: Mapping[str, Any]) -> tuple[int | None, int]:
    """What a budget is charged for a request, and how much of that it had committed already."""
    if ask.hosts and not scope:
        return 0, 0  # the organisation pays for its hosts either way
    if not cost or not ask.hourly_micros:
        return cost, 0
    own = sum(host.hourly_micros for host in ask.hosts if scope.items() <= host._asdict().items())
    return cost, cost * own // ask.hourly_micros


class BudgetGate:
    def preview(self, ask: Ask) -> Verdict | None:
        if not (covering := _covering(ask)):
            return None
        now = timezone.now()
        since = _counted_since(_open(ask.kind, ask.subject_id).first(), now)
        if not (rooms := _rooms(ask, covering, now, since)):
            return None
        held = rooms[0].holds
        words = f"It would be held. {_why(ask, rooms)}" if held else _fits(ask, rooms[0])
        return Verdict(held, message=words, budgets=rooms)

    def admit(self, ask: Ask, *, was_held: bool) -> Verdict:
        if not was_held and not _covering(ask):
            return Verdict()
        locks.hold_until_commit("budgets")
        hold = _open(ask.kind, ask.subject_id).select_for_update().first()
        if hold and hold.status == HoldStatus.DECLINED:
            holds.close(hold)
            return Verdict(declined=True, message=f"{hold.decided_by} declined it: {hold.reason}")
        if hold and hold.status == HoldStatus.APPROVED:
            if _was_approved(ask, hold):
                return holds.release(
                    hold, f"{hold.decided_by} approved an exception: {hold.reason}"
                )
            holds.close(hold)
            hold = None
        now = timezone.now()
        since = _counted_since(hold, now)
        rooms = _rooms(ask, covering := _covering(ask), now, since)
        if not rooms or not rooms[0].holds:
            return holds.release(hold, "Its budgets have room for it now.") if hold else Verdict()
        why = _why(ask, rooms) + _on_waiting(ask, since, now)
        if hold:
            _record(hold, ask, rooms[0], why)
        else:
            _record(hold := _new_hold(ask), ask, rooms[0], why)
            full = {room.id for room in rooms if room.holds}
            holds.announce(hold, [budget for budget in covering if budget.pk in full])
        return Verdict(True, message=f"{HELD} {why}", budgets=rooms)

    def is_held(self, kind: RequestKind, subject_id: int) -> bool:
        return _open(kind, subject_id).exists()

    def withdraw(self, kind: RequestKind, subject_id: int) -> None:
        if hold := _open(kind, subject_id).select_for_update().first():
            holds.close(hold, HoldStatus.WITHDRAWN)


def _open(kind: RequestKind, subject_id: int) -> Any:
    return Hold.objects.open().filter(kind=kind, subject_id=subject_id)


def _covering(ask: Ask) -> list[Budget]:
    # A preview's purpose is still in the letter case that was typed.
    purposes = ("", name_key(ask.purpose))
    return [
        budget
        for budget in Budget.objects.current().filter(enforce=True).prefetch_related("amounts")
        if budget.team_id in (None, ask.team_id) and name_key(budget.purpose) in purposes
    ]


def _counted_since(hold: Hold | None, now: datetime) -> datetime:
    """Or whatever waits would fit in the month's last minutes, and then spend the next month's."""
    return min(now, max(hold.held_at, midnight(month_of(now)))) if hold else now


def _rooms(ask: Ask, covering: Sequence[Budget], now: datetime, since: datetime) -> list[Room]:
    """The request is priced as if it had gone ahead at `since`."""
    standings = budgets.standings(month_of(now), now, covering)
    rooms = [_room(ask, standing, since) for standing in standings]
    return sorted(rooms, key=lambda r: (not r.holds, r.expected_cost == 0, r.left or r.free, r.id))


def _room(ask: Ask, standing: Standing, since: datetime) -> Room:
    budget, scope = standing.budget, budgets.scope_of(standing.budget)
    cost, own = charge(ask, expected_cost(ask, since), scope)
    _, counted = charge(ask, expected_cost(ask, standing.now), scope)
    committed = to_dollars(max(0, to_micros(standing.committed) - counted))
    # The hours that its own hosts have had meanwhile are in what is spent.
    dollars = None if cost is None else to_dollars(cost - (own - counted))
    return Room(budget.pk, budget.name, standing.amount, standing.spent, committed, dollars)


def _was_approved(ask: Ask, hold: Hold) -> bool:
    if hold.hourly_cost is None:
        return True
    most = to_micros(hold.hourly_cost * _APPROVAL_STRETCHES_TO)
    return ask.hourly_micros is not None and ask.hourly_micros <= most


def _new_hold(ask: Ask) -> Hold:
    about = ("kind", "subject_id", "name", "requested_by", "team_id", "purpose")
    return Hold(**{name: getattr(ask, name) for name in about})


def _record(hold: Hold, ask: Ask, room: Room, why: str) -> None:
    hold.budget_id, hold.message, hold.expected_cost = room.id, why, room.expected_cost
    hold.hourly_cost = None if ask.hourly_micros is None else to_dollars(ask.hourly_micros)
    hold.over_by = None if room.left is None else -room.left
    hold.save()
    live.publish("alerts")


def _cost(ask: Ask, cost: Decimal) -> str:
    period = "by the month's end" if ask.seconds is None else "this month"
    return f"It is expected to cost {format_usd(cost)} {period}"


def _fits(ask: Ask, room: Room) -> str:
    assert room.expected_cost is not None
    assert room.left is not None
    if not room.expected_cost:
        return f"It adds nothing to the budget {room.name}."
    left = f"{format_usd(room.left)} of the budget {room.name}"
    return f"{_cost(ask, room.expected_cost)}, which leaves {left}, after what is committed."


def _why(ask: Ask, rooms: Sequence[Room]) -> str:
    room = rooms[0]
    if room.expected_cost is None or room.left is None:
        return (
            f"It has no price, so the budget {room.name} cannot tell whether it fits. It waits "
            "until finance enters a rate or approves an exception."
        )
    others = ", ".join(other.name for other in rooms[1:] if other.holds)
    return (
        f"{_cost(ask, room.expected_cost)}, which would take the budget {room.name} "
        f"{format_usd(-room.left)} over: of its {format_usd(room.amount)}, "
        f"{format_usd(room.spent)} is spent and {format_usd(room.committed)} committed. "
        + (f"There is no room in {others} either. " if others else "")
        + "It waits until there is room, or finance approves an exception."
    )


def _on_waiting(ask: Ask, since: datetime, now: datetime) -> str:
    if expected_cost(ask, since) == expected_cost(ask, now):
        return ""
    return f" Waiting makes it no cheaper: it is counted from {since.day} {since:%b, %H:%M} UTC."
