"""How many machines a pool should have, by Kubernetes' HPA algorithm. No database, no clock.

Unlike Kubernetes, it never shrinks a pool while a reading is missing or a run waits for room.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from training.models import Pool

TOLERANCE = Fraction(1, 10)
# After a longer gap, nobody knows what demand did meanwhile.
_FORGETS_AFTER_S = 120


@dataclass(frozen=True)
class Readings:
    utilization: Sequence[float | None] = ()
    """Percent, for each machine that should report. None where it does not."""
    starting: int = 0
    waiting_runs: int = 0
    standby_runs: int = 0
    """Those of the waiting runs that serve. They are spare replicas until requests pile up."""
    widest_run: int = 0
    """The nodes of the widest of them."""
    urgent_nodes: int = 0
    """Of those that are critical, or near their deadlines."""
    occupied: int = 0
    """Machines that have jobs, and are not due to be replaced."""
    free_gpus: int = 0
    depths: Sequence[int | None] = ()
    """For each serving job. None where its last report is old."""

    @property
    def mean_utilization(self) -> float | None:
        known = [percent for percent in self.utilization if percent is not None]
        return sum(known) / len(known) if known else None

    @property
    def known_depth(self) -> int:
        return self.waiting_runs + sum(filter(None, self.depths))

    @property
    def depth(self) -> int | None:
        """None while any serving job's is missing."""
        return None if None in self.depths else self.known_depth


@dataclass(frozen=True)
class History:
    """Times are seconds."""

    at: float = 0
    wishes: list[list[float]] = field(default_factory=list)
    """Each size that the readings called for, with the time from which they did."""
    changes: list[list[float]] = field(default_factory=list)
    """Each change of the target, with its time."""


@dataclass(frozen=True)
class Decision:
    size: int
    reason: str
    history: History


def decide(pool: Pool, current: int, readings: Readings, history: History, now: float) -> Decision:
    if pool.fixed_size is not None:
        return Decision(pool.fixed_size, "Its size is fixed.", History(now))
    if not pool.min_size <= current <= pool.max_size:
        size = _within(current, pool.min_size, pool.max_size)
        why = f"It keeps {pool.min_size} to {machines(pool.max_size)}."
        return Decision(size, why, History(now))
    wish, why = _wish(pool, current, readings)
    wishes = history.wishes if 0 <= now - history.at <= _FORGETS_AFTER_S else []
    if not wishes or wishes[-1][1] != wish:
        wishes = [*wishes, [now, wish]]
    stable = _within(
        current,
        min(_since(wishes, now - pool.scale_up_window, current)),
        max(_since(wishes, now - pool.scale_down_window, current)),
    )
    added = sum(n for at, n in history.changes if n > 0 and now - at < pool.scale_up_period)
    removed = -sum(n for at, n in history.changes if n < 0 and now - at < pool.scale_down_period)
    bounded = _within(stable, pool.min_size, pool.max_size)
    size = _within(
        bounded,
        current - max(0, pool.scale_down_step - int(removed)),
        current + max(0, pool.scale_up_step - int(added)),
    )
    changes = [*history.changes, [now, size - current]] if size != current else history.changes
    longest_period = max(pool.scale_up_period, pool.scale_down_period)
    remembered = History(
        now,
        _from(wishes, now - max(pool.scale_up_window, pool.scale_down_window)),
        [change for change in changes if now - change[0] < longest_period],
    )
    return Decision(size, f"{why} {_why_not_all(pool, wish, bounded, size)}".strip(), remembered)


def _within(size: int, least: int, most: int) -> int:
    return max(least, min(most, size))


def machines(count: int) -> str:
    return f"{count} machine{'' if count == 1 else 's'}"


def _from(wishes: list[list[float]], start: float) -> list[list[float]]:
    """The one that stood at `start`, and those after it."""
    before = [wish for wish in wishes if wish[0] <= start]
    return before[-1:] + wishes[len(before) :]


def _since(wishes: list[list[float]], start: float, current: int) -> list[int]:
    """Where they do not reach back to `start`, the unknown time speaks for the present size."""
    sizes = [int(size) for _, size in _from(wishes, start)]
    return sizes if wishes[0][0] <= start else [current, *sizes]


def _wish(pool: Pool, current: int, readings: Readings) -> tuple[int, str]:
    by_use = _by_utilization(pool.target_utilization, current, readings)
    depth, target = readings.known_depth, pool.target_queue_depth
    steady = current and _is_near_one(Fraction(depth, target * current))
    wish = max(by_use, current if steady else math.ceil(Fraction(depth, target)))
    mean = readings.mean_utilization
    use = "unknown" if mean is None else f"{mean:.0f}% for a target of {pool.target_utilization}%"
    facts = f"Utilization is {use}, and queue depth is {depth:,} for a target of {target:,} each."
    if not current:
        facts = f"It has no machines, and its queue depth is {depth:,}."
    least, why = _floor(readings)
    if max(wish, least) < current and (doubt := _reason_to_stay(readings)):
        return current, f"{facts} It does not shrink while {doubt}."
    if wish < least:
        return least, f"{facts} {why}"
    return wish, f"{facts} That calls for {machines(wish)}."


def _floor(readings: Readings) -> tuple[int, str]:
    """Averages cannot tell that a run does not fit, or must not wait."""
    widest, urgent = readings.widest_run, readings.urgent_nodes
    scattered = readings.free_gpus and readings.waiting_runs > readings.standby_runs
    if scattered and readings.occupied and widest > urgent:
        why = f"The free GPUs are scattered, and a run waits for {machines(widest)}."
        return readings.occupied + widest, why
    if urgent and readings.occupied + urgent > widest:
        return readings.occupied + urgent, f"Urgent runs wait for {machines(urgent)} of their own."
    return widest, f"A run waits for {machines(widest)}."


def _is_near_one(ratio: Fraction) -> bool:
    return abs(ratio - 1) <= TOLERANCE


def _by_utilization(target: int, current: int, readings: Readings) -> int:
    known = [Fraction(percent) for percent in readings.utilization if percent is not None]
    if not known:
        return 0
    ratio = sum(known, Fraction(0)) / (target * len(known))
    if ratio > 1:
        # Machines that are silent or still to come count as idle, or each pass would add more.
        ratio = max(Fraction(1), ratio * len(known) / max(current, len(readings.utilization)))
    if _is_near_one(ratio):
        return current
    needed = math.ceil(sum(known, Fraction(0)) / target)
    return needed if ratio > 1 else min(current, needed)


def _reason_to_stay(readings: Readings) -> str:
    if None in readings.utilization:
        return "a machine gives no reading"
    if None in readings.depths:
        return "a serving job gives no queue depth"
    if readings.starting and not readings.utilization:
        return "its machines have yet to report"
    return "runs wait for room" if readings.waiting_runs > readings.standby_runs else ""


def _why_not_all(pool: Pool, wish: int, bounded: int, size: int) -> str:
    if size == wish:
        return ""
    if size == (pool.max_size if wish > size else pool.min_size):
        return f"It keeps at {'most' if wish > size else 'least'} {size}."
    if size < bounded:
        return f"It adds at most {pool.scale_up_step} in {pool.scale_up_period} s."
    if size > bounded:
        return f"It removes at most {pool.scale_down_step} in {pool.scale_down_period} s."
    if wish > size:
        return f"Demand must stay that high for {pool.scale_up_window} s first."
    return f"Demand must stay that low for {pool.scale_down_window} s first."
