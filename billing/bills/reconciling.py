"""The bridge from our estimate to a bill's total. Every step is named, and they sum exactly."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import BigIntegerField, F, QuerySet, Sum
from django.db.models.functions import Abs, Cast

from billing import coverage
from billing.bills.charges import Charges
from billing.bills.reading.shapes import Category, Charge
from billing.models import Bill, BillPeriod, Variance
from core.money import to_dollars

STEPS = {
    "estimate": ("Our estimate", "Running time and prices, on the days that the bill covers."),
    "hours": ("Hours", "The bill counts more or less running time than we saw."),
    "rates": ("Rates", "The bill's price for an hour differs from ours."),
    "commitments": (
        "Commitments",
        "What Reserved Instances and Savings Plans saved, and reservations that went unused.",
    ),
    "discounts": ("Discounts on GPUs", "Negotiated discounts, less those in our estimate."),
    "disks": ("Disks", "Billed against estimated, for the volumes that the bill names."),
    "unseen": ("Billed, but not seen", "GPU usage that matches no machine that we watched."),
    "unbilled": ("Seen, but not billed", "Machines that we saw running, with no row in the bill."),
    "in_budgets": ("GPU cost in budgets", "Net amortized, before credits and tax."),
    "pending": ("GPU days not yet complete", "Our estimate still applies on these."),
    "other_services": ("Everything else", "The rest of the bill, amortized."),
    "other_discounts": ("Discounts on the rest", "With those that name no usage."),
    "timing": ("Timing of payments", "Paid this month, less what is amortized into it."),
    "credits": ("Credits and refunds", ""),
    "tax": ("Tax", ""),
    "invoice": ("Invoice total", "Billed, net of discounts and credits, with tax."),
}
_ENOUGH_HOURS = Decimal("0.8")
_TOTALS = ("estimate", "in_budgets", "invoice")
_SUMMED = ("estimate", *Variance.CAUSES, "disks_billed", "estimated_seconds", "billed_seconds")


@dataclass(frozen=True)
class Step:
    key: str
    amount: Decimal

    @property
    def name(self) -> str:
        return STEPS[self.key][0]

    @property
    def meaning(self) -> str:
        return STEPS[self.key][1]

    @property
    def is_total(self) -> bool:
        return self.key in _TOTALS


def _sums() -> dict[str, Any]:
    return {f"sum_{n}": Cast(Sum(n, default=0), BigIntegerField()) for n in _SUMMED}


def _in_force(period: BillPeriod) -> QuerySet[Variance]:
    return period.variances.filter(posting__live=True)


def bridge(period: BillPeriod) -> list[Step]:
    summed = {name[4:]: to_dollars(n) for name, n in _in_force(period).aggregate(**_sums()).items()}
    amounts = {key: summed[key] for key in ("estimate", *Variance.CAUSES)}
    amounts["in_budgets"] = sum(amounts.values(), Decimal(0))
    costs = [c for c in period.charges.each if c.category not in (Category.CREDIT, Category.TAX)]
    whole, gpu = Charges(costs).amounts, Charges(costs).gpu.amounts
    rest = Charges([charge for charge in costs if _is_other_service(charge)]).amounts.amortized
    amounts |= {
        "pending": _in_micros(gpu.net_amortized - amounts["in_budgets"] + summed["disks_billed"]),
        "other_services": rest - summed["disks_billed"],
        "other_discounts": whole.net_amortized - gpu.net_amortized - rest,
        "timing": whole.net_billed - whole.net_amortized,
        "credits": period.charges.credits,
        "tax": period.charges.tax,
        "invoice": period.charges.amounts.net_billed,
    }
    # The ledger keeps micro-dollars, and a bill has more places.
    told = sum(amount for key, amount in amounts.items() if key not in _TOTALS)
    amounts["other_services"] += amounts["invoice"] - amounts["estimate"] - told
    return [Step(key, amounts[key]) for key in STEPS]


def _is_other_service(charge: Charge) -> bool:
    return not charge.gpu and charge.category != Category.DISCOUNT


def _in_micros(dollars: Decimal) -> Decimal:
    return round(dollars, 6) if abs(dollars) > Decimal("0.000001") else Decimal(0)


def by_machine(period: BillPeriod, cause: str = "") -> QuerySet[Variance, Any]:
    """Largest difference first. Where the bill names no machine, a row is one account's type."""
    if cause and cause not in Variance.CAUSES:
        raise ValidationError({"cause": f"Choose one of {', '.join(Variance.CAUSES)}."})
    difference = sum((F(f"sum_{name}") for name in Variance.CAUSES[1:]), F("sum_hours"))
    rows = (
        _in_force(period)
        .values("instance", "instance__name", "instance__provider_id", "account", "resource")
        .annotate(type=F("instance_type"), **_sums())
        .annotate(difference=difference, billed=F("sum_estimate") + difference)
    )
    size = F(f"sum_{cause}") if cause else F("difference")
    shown = rows.exclude(**{f"sum_{cause}": 0}) if cause else rows
    return shown.order_by(Abs(size).desc(), "account", "type", "instance", "resource")


def doubts(period: BillPeriod) -> list[str]:
    """What may be wrong with the month's figures, now that this bill is in force."""
    found = [coverage.counted_twice(period.month)]
    hours = {"seen": Sum("estimated_seconds"), "billed": Sum("billed_seconds")}
    by_day = _in_force(period).values_list("posting__day").annotate(**hours)
    if short := sorted(day for day, seen, billed in by_day if billed < seen * _ENOUGH_HOURS):
        first, more = f"{short[0].day} {short[0]:%B}", len(short) - 1
        found.append(
            f"On {first}{f' and {more} later day' + 's' * (more > 1) if more else ''}, the bill "
            "has far fewer GPU hours than we saw, and its figures stand in for ours. If it was "
            "written before then, or lacks a part, import the whole of a newer delivery."
        )
    return [doubt for doubt in found if doubt]


def warnings_of(bill: Bill) -> list[str]:
    in_force = [period for period in bill.periods.all() if period.live]
    return list(dict.fromkeys([*bill.warnings, *(d for p in in_force for d in doubts(p))]))
