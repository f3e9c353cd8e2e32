"""A bill's bridge as bars, in cents that still add up. Floats here only place the bars."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal

from billing.bills.reconciling import Step

_CENT = Decimal("0.01")


@dataclass(frozen=True)
class Bar:
    step: Step
    cents: Decimal
    left: float
    width: float


def _in_cents(steps: Sequence[Step]) -> dict[str, Decimal]:
    """What rounding leaves over goes to the largest step before each total, so they add up."""
    cents = {step.key: step.amount.quantize(_CENT, ROUND_HALF_UP) for step in steps}
    level, section = Decimal(0), list[Step]()
    for step in steps:
        if not step.is_total:
            section.append(step)
            continue
        if section:
            largest = max(section, key=lambda each: abs(each.amount))
            cents[largest.key] += cents[step.key] - level - sum(cents[s.key] for s in section)
        level, section = cents[step.key], []
    return cents


def bars(steps: Sequence[Step]) -> Iterator[Bar]:
    spans, level, cents = [], Decimal(0), _in_cents(steps)
    for step in steps:
        start = Decimal(0) if step.is_total else level
        level = start + cents[step.key]
        spans.append((step, start, level))
    low = min(Decimal(0), *(end for _, _, end in spans))
    scale = 100 / float(max(_CENT, *(end for _, _, end in spans)) - low)
    for step, start, end in spans:
        if step.is_total or start != end:
            left, width = float(min(start, end) - low), float(abs(end - start))
            yield Bar(step, end - start, round(left * scale, 2), round(width * scale, 2))
