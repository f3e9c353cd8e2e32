"""Rounding micro-dollars to cents, so that the parts still sum to the whole."""

from collections.abc import Sequence
from decimal import Decimal

CENT = 10_000
"""In micro-dollars."""


def nearest(micros: int) -> int:
    return (micros + CENT // 2) // CENT


def in_dollars(cents: int) -> Decimal:
    return Decimal(cents).scaleb(-2)


def share_out(cents: int, amounts: Sequence[int]) -> list[int]:
    """Round each amount to cents, by largest remainder, so that together they make `cents`.

    Amounts may be negative. Where `cents` is their sum rounded, none moves by a whole cent.
    """
    if not amounts:
        return []
    parts = [micros // CENT for micros in amounts]
    each, left_over = divmod(cents - sum(parts), len(parts))
    by_remainder = sorted(range(len(parts)), key=lambda index: -(amounts[index] % CENT))
    for index in by_remainder[:left_over]:
        parts[index] += 1
    return [part + each for part in parts]
