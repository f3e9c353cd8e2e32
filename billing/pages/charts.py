"""Charts of a month's spend. Floats here only place points; no figure is computed from them."""

from collections.abc import Callable
from datetime import date, timedelta

from billing.spend import Spend
from core.pages.charts import Chart, Series, label_of
from core.periods import midnight, next_month

_MOST_GROUPS = 7


def daily(groups: dict[str, Spend], month: date, link: Callable[[date], str]) -> Chart:
    """Takes the groups largest first."""
    named = list(groups.items())
    if len(named) > _MOST_GROUPS + 1:
        rest = Spend([line for _, spent in named[_MOST_GROUPS:] for line in spent.lines])
        named[_MOST_GROUPS:] = [("", rest)]
    series = []
    for name, spent in named:
        by_day = sorted(spent.by("day").items())
        series.append(
            Series(
                name or "Others",
                [day.isoformat() for day, _ in by_day],
                [float(total.dollars) for _, total in by_day],
                "bar",
                colour="faint" if name in ("", "Unassigned") else "",
                links=[link(day) for day, _ in by_day],
            )
        )
    half_day = timedelta(hours=12)
    x_range = [
        label_of(midnight(month) - half_day),
        label_of(midnight(next_month(month)) - half_day),
    ]
    return Chart("daily", "Daily spend", "$", series, x_range)
