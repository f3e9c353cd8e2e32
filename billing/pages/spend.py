"""Where the money went, and the ledger rows behind it."""

from dataclasses import dataclass
from typing import Any

from django.http import HttpResponse
from django.shortcuts import render

from billing import accounts, spend
from billing.budgets import month_end_at_this_rate
from billing.pages import charts, filters
from billing.reports import closing, explorer
from billing.reports.dimensions import DIMENSIONS, NONE
from billing.reports.explorer import Exploration, Figures, Question
from billing.reports.period import INTERVALS, Period
from billing.selection import Selection
from billing.spend import BY_GROUPINGS, GROUPINGS
from core.access import Can
from core.pages.base import Request, page_of, requires
from core.pages.tags import link
from core.periods import this_month

# Opening a group filters by it, and groups by what one would ask next.
_OPENED_BY = {
    "team": "purpose",
    "purpose": "owner",
    "owner": "run",
    "run": "instance_type",
    "account": "region",
    "region": "instance_type",
    "instance_type": "market",
    "market": "team",
}


@dataclass(frozen=True)
class Share:
    name: str
    total: spend.Total
    url: str


def _filter_for(grouping: str, name: str) -> dict[str, str]:
    if grouping == "instance_type" and name in (spend.NO_TYPE, spend.NO_BILLED_TYPE):
        return {grouping: NONE, "billed": "false" if name == spend.NO_TYPE else "true"}
    return {grouping: name}


def breakdowns(spent: spend.Spend, query: dict[str, str]) -> dict[str, list[Share]]:
    """For each grouping, its shares, largest first, each with a link to its ledger rows."""
    return {
        grouping: [
            Share(name, part.total, link("ledger", query | _filter_for(grouping, name)))
            for name, part in spent.named_parts(grouping).items()
        ]
        for grouping in GROUPINGS
    }


@requires(Can.READ)
def spend_page(request: Request) -> HttpResponse:
    question = Question(request.GET)
    if kind := request.GET.get("download"):
        return explorer.download(kind, explorer.explore(question), question)
    found = explorer.to_show(question)
    month, total = question.selected_month, found.whole.total
    shares = breakdowns(question.spend(*BY_GROUPINGS), question.given)
    page = page_of(request, found.groups, size=25)

    def rows_of(bar: Period) -> str:
        return link("ledger", question.filters | bar.query)

    context = filters.context(request, question, "spend") | {
        "found": found,
        "is_reused": found.as_of != question.now,
        "total": total,
        "forecast": month == this_month() and month_end_at_this_rate(total, month, found.as_of),
        "since": month and closing.since_closing(month, question.now),
        "whole": _linked(found.whole, found, question),
        "page": page,
        "groups": [_linked(figures, found, question) for figures in page],
        "movers": [_linked(figures, found, question) for figures in found.movers],
        "breakdowns": [
            (GROUPINGS[key], each) for key, each in shares.items() if key != found.dimension.name
        ],
        "dimensions": DIMENSIONS.values(),
        "intervals": INTERVALS,
        "chart": charts.over_time(found, rows_of),
    }
    return render(request, "spend/spend.html", context)


def _linked(figures: Figures, found: Exploration, question: Question) -> dict[str, Any]:
    """A group's figures, each with the address of the ledger rows that sum to it."""
    only = {found.dimension.name: figures.group.key} if figures.group.key else {}
    periods = {"compared": found.compared, "previous": found.previous}
    return {
        "figures": figures,
        "rows": link("ledger", question.given | only),
        "billed": link("ledger", question.given | only, billed="true"),
        "explore": link("spend", question.given | only, by=_OPENED_BY[found.dimension.name]),
        **{
            name: link("ledger", question.filters | only | period.query)
            for name, period in periods.items()
            if period
        },
    }


@requires(Can.READ)
def ledger(request: Request) -> HttpResponse:
    selection = Selection(request.GET)
    page, names = page_of(request, selection.listing()), accounts.names()
    context = filters.context(request, selection, "ledger") | {
        "page": page,
        "rows": [
            (row, selection.total_of(row), names.get(row.account, row.account)) for row in page
        ],
        "total": selection.spend().total,
    }
    return render(request, "spend/ledger.html", context)
