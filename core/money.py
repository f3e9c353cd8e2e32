"""Money is integer micro-dollars in the ledger and Decimal at the edges, never a float."""

from collections.abc import Sequence
from decimal import ROUND_HALF_UP, Decimal
from fractions import Fraction
from typing import Any

from django import forms
from django.core.validators import DecimalValidator, MaxValueValidator, MinValueValidator
from django.db import models

MICROS_PER_DOLLAR = 1_000_000
MAX_DOLLARS = Decimal(10**10)
MAX_HOURLY_RATE = Decimal(100_000)


def to_micros(dollars: Decimal) -> int:
    return int((dollars * MICROS_PER_DOLLAR).to_integral_value(ROUND_HALF_UP))


def to_dollars(micros: int) -> Decimal:
    return Decimal(micros).scaleb(-6)


def format_usd(dollars: Decimal, *, most_places: int = 2) -> str:
    """`$1,234.50`. Places after the cents are shown only where they are not zero."""
    rounded = dollars.quantize(Decimal(1).scaleb(-most_places), ROUND_HALF_UP)
    whole, _, places = f"{abs(rounded):,f}".partition(".")
    cents = "." + places.rstrip("0").ljust(2, "0") if places else ""
    return f"{'−' if rounded < 0 else ''}${whole}{cents}"


def cost_between(hourly_micros: int | Fraction, start: int, end: int) -> int:
    """The cost of the seconds from `start` to `end`, both counted from the epoch.

    Rounding the running total, not each piece, means that however a period is cut, its pieces
    sum to the same amount.
    """
    return hourly_micros * end // 3600 - hourly_micros * start // 3600 if end > start else 0


def split(total: int, weights: Sequence[int | Fraction]) -> list[int]:
    """Share out `total` by largest remainder, so that the parts always sum to it."""
    whole = sum(weights)
    if whole <= 0:
        raise ValueError("at least one weight must be positive")
    parts = [total * weight // whole for weight in weights]
    if left_over := total - sum(parts):
        remainders = [total * weight % whole for weight in weights]
        by_remainder = sorted(range(len(parts)), key=remainders.__getitem__, reverse=True)
        for index in by_remainder[:left_over]:
            parts[index] += 1
    return parts


class _DollarInput(forms.DecimalField):
    def prepare_value(self, value: Any) -> Any:
        return f"{value.normalize():f}" if isinstance(value, Decimal) else value


class DollarField(models.Field[Any, Any]):
    """Decimal dollars in Python and whole micro-dollars in the database.

    Django's DecimalField is a float on SQLite.
    """

    default_validators = [
        DecimalValidator(17, 6),
        MinValueValidator(Decimal(0)),
        MaxValueValidator(MAX_DOLLARS),
    ]

    def get_internal_type(self) -> str:
        return "BigIntegerField"

    def from_db_value(self, value: int | None, *context: Any) -> Decimal | None:
        return None if value is None else to_dollars(value)

    def to_python(self, value: Any) -> Decimal | None:
        return None if value is None else Decimal(str(value))

    def get_prep_value(self, value: Any) -> int | None:
        return None if value is None else to_micros(Decimal(str(value)))

    def formfield(self, *args: Any, **kwargs: Any) -> Any:
        own: dict[str, Any] = {
            "form_class": _DollarInput,
            "min_value": 0,
            "widget": forms.NumberInput({"step": "any", "inputmode": "decimal"}),
        }
        return super().formfield(**own | kwargs)
