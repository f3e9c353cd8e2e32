"""Charts of a month's spend. Floats here only place points; no figure is computed from them."""

from datetime import date, datetime, timedelta
from decimal import Decimal
from itertools import accumulate

from billing.budgets import Standing, month_end_at_this_rate
from billing.models.budgets import parse_threshold
from billing.spend import Spend, Total
from core.pages.charts import Chart, Series, label_of
from core.periods import days, midnight, next_month


def cumulative(spent: Spend, month: date, now: datetime, standing: Standing | None) -> Chart:
    end = midnight(next_month(month))
    by_day = spent.by("day")
    elapsed = [day for day in days(month, end.date()) if midnight(day) <= now]
    times = [midnight(month), *(min(midnight(day + timedelta(1)), now) for day in elapsed)]
    amounts = [Decimal(0), *accumulate(by_day.get(day, Total()).dollars for day in elapsed)]
    series = [
        Series("Spent", [label_of(t) for t in times], [float(a) for a in amounts], "area", "accent")
    ]
    if now < end and spent.total.hourly:
        ahead = [float(amounts[-1]), float(month_end_at_this_rate(spent.total, month, now))]
        series.append(
            Series("At this burn rate", [label_of(now), label_of(end)], ahead, "dashed", "muted")
        )
    levels = {}
    if standing:
        for percent in sorted({*map(parse_threshold, standing.budget.thresholds), Decimal(100)}):
            levels["Budget" if percent == 100 else f"{percent}%"] = float(
                standing.amount * percent / 100
            )
    x_range = [label_of(midnight(month)), label_of(end)]
    return Chart("cumulative", "Spend so far", "$", series, x_range, levels=levels)
