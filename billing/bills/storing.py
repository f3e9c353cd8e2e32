"""Storing what a delivery says, and judging it against the deliveries in force."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import islice

import msgspec
from django.core.exceptions import ValidationError

from billing.bills import days
from billing.bills.reading.shapes import Delivery
from billing.bills.variances import Line
from billing.models import Bill, BillAccount, BillLine, BillPeriod
from core import bulk, teams
from core.money import MAX_DOLLARS, format_usd, to_micros

_LINES_A_WRITE = 5000
_MOST = to_micros(MAX_DOLLARS)


def store(bill: Bill, delivery: Delivery, keep_alive: Callable[[], None]) -> list[BillPeriod]:
    """In short transactions, and none of it live."""
    periods = {}
    for read in delivery.periods:
        period = periods[read.payer, read.month] = bill.periods.create(
            payer=read.payer,
            month=read.month,
            provider=read.provider,
            final=read.final,
            sums=msgspec.to_builtins(read.charges),
        )
        BillAccount.objects.bulk_create(
            BillAccount(period=period, account=account.id, name=account.name, **span._asdict())
            for account in read.accounts
            if (span := days.span_of(account, read, bill.delivered_at))
        )
        keep_alive()
    tidy = lru_cache(10_000)(teams.tidy)
    lines = (
        (piece.day, *_line(piece, periods[piece.line.payer, piece.line.month].pk, tidy))
        for piece in days.pieces(delivery.lines)
    )
    while some := list(islice(lines, _LINES_A_WRITE)):
        bulk.insert(BillLine, ("day", *Line._fields), some)
        keep_alive()
    return list(periods.values())


def _line(piece: days.Piece, period_id: int, tidy: Callable[[str], str]) -> Line:
    read, amounts = piece.line, (piece.seconds, piece.amortized, piece.net)
    if max(map(abs, amounts)) > _MOST:
        raise ValidationError(
            f"The rows for {read.resource or read.instance_type} on {piece.day} come to more than "
            f"{format_usd(MAX_DOLLARS, most_places=0)}, or to an impossible number of hours."
        )
    what = (read.account, read.region, read.resource, read.disk, read.instance_type, read.market)
    payer = (tidy(read.team), tidy(read.purpose), tidy(read.owner))
    return Line(period_id, *what, read.category.value, read.committed, *payer, *amounts)


def replaced_by(new: Sequence[BillPeriod]) -> tuple[list[BillPeriod], list[str]]:
    """The live periods that these take the place of, and what to warn of."""
    same_months = BillPeriod.objects.filter(live=True, month__in={p.month for p in new})
    coming = {(period.payer, period.month): period for period in new}
    replaced, warnings = [], list[str]()
    for old in same_months.select_related("bill").prefetch_related("accounts"):
        if successor := coming.get((old.payer, old.month)):
            replaced.append(old)
            warnings += _doubts(old, successor)
            continue
        for period in new:
            _check_apart(old, period)
    return replaced, warnings


def _doubts(old: BillPeriod, new: BillPeriod) -> Iterator[str]:
    was, now = (max((a.last_day for a in p.accounts.all()), default=p.month) for p in (old, new))
    missing = {a.account for a in old.accounts.all()} - {a.account for a in new.accounts.all()}
    if now < was:
        why = f"its usage ends on {now.day} {now:%B}, and that one's on {was.day} {was:%B}"
    elif old.final and not new.final:
        why = "that one was invoiced, and this one is not"
    elif missing:
        why = f"it lacks the account {min(missing)}"
    elif new.charges.rows < old.charges.rows and new.bill.format == old.bill.format:
        why = f"it has {new.charges.rows:,} rows, and that one had {old.charges.rows:,}"
    else:
        return
    yield (
        f"For {new}, this looks older than {old.bill}, which it replaced, or lacks a part: {why}. "
        "If so, import the whole of the newest delivery."
    )


def _check_apart(old: BillPeriod, new: BillPeriod) -> None:
    """An account that moves to another payer is on both bills for the day of the move only."""
    theirs = {account.account: account for account in old.accounts.all()}
    for ours in new.accounts.filter(account__in=theirs):
        other = theirs[ours.account]
        first, last = max(ours.first_day, other.first_day), min(ours.last_day, other.last_day)
        same = (ours.first_day, ours.last_day) == (other.first_day, other.last_day)
        if ours.account and (first < last or same):
            raise ValidationError(
                f"The account {ours.account} is already billed for these days by {old.bill}, under "
                f"the payer “{old.payer}”, and this names the payer “{new.payer}”. It would count "
                "twice. Withdraw that bill first if this one should take its place."
            )
