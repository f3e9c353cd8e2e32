"""Folding samples into minutes and hours, and counting busy seconds. No database, no clock."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import groupby
from operator import or_
from typing import Any

from core.periods import HOUR
from fleet.telemetry.packing import HOST, Columns, Summaries, Summary, metrics_of

_BITS = "throttle_reasons"


@dataclass
class Hour:
    seen: int = 0
    """A bit for each second that has been counted, so that none ever counts twice."""
    activity: dict[str, list[int]] = field(default_factory=dict)
    """Busy and measured seconds, by GPU id."""


def covered_seconds(time_ms: int, interval: float) -> range:
    """The seconds that a sample speaks for. One extra makes up for a late tick."""
    second = time_ms // 1000
    return range(second - math.ceil(interval), second + 1)


def count_activity(
    hours: dict[int, Hour], times: list[int], interval: float, columns: Columns, busy_percent: float
) -> bool:
    """Count the seconds that are new. Returns whether there were any."""
    claimed: dict[int, list[int]] = {}  # in each hour, the seconds that each sample speaks for
    for position, time_ms in enumerate(times):
        for start, seconds in _claim(hours, covered_seconds(time_ms, interval)):
            if start not in claimed:
                claimed[start] = [0] * len(times)
            claimed[start][position] = seconds
    for start, weights in claimed.items():
        for gpu, series in columns.items():
            if gpu != HOST:
                _count(hours[start], str(gpu), zip(series[0], weights, strict=False), busy_percent)
    return bool(claimed)


def _count(
    hour: Hour, gpu: str, utilization: Iterable[tuple[float | None, int]], busy_percent: float
) -> None:
    busy = measured = 0
    for percent, seconds in utilization:
        if percent is not None:
            measured += seconds
            if percent >= busy_percent:
                busy += seconds
    if measured:
        before = hour.activity.get(gpu, (0, 0))
        hour.activity[gpu] = [before[0] + busy, before[1] + measured]


def _claim(hours: dict[int, Hour], seconds: range) -> Iterator[tuple[int, int]]:
    for start in range(seconds.start // HOUR * HOUR, seconds.stop, HOUR):
        first, end = max(seconds.start, start), min(seconds.stop, start + HOUR)
        hour = hours.setdefault(start, Hour())
        if new := ((1 << end - first) - 1 << first - start) & ~hour.seen:
            hour.seen |= new
            yield start, new.bit_count()


def summarise_minutes(times: list[int], columns: Columns) -> Iterator[tuple[int, Summaries]]:
    first = 0
    for minute, members in groupby(times, lambda time_ms: time_ms // 60_000):
        end = first + len(list(members))
        summaries: Summaries = {}
        for device, series in columns.items():
            if end - first < len(times):
                series = [column[first:end] for column in series]
            summaries[device] = list(map(_summarise, metrics_of(device), series))
        yield minute * 60, summaries
        first = end


def _summarise(metric: str, values: list[Any]) -> Summary | None:
    try:
        total = sum(values)
    except TypeError:  # quicker than looking for a gap, which few columns have
        return _summarise(metric, [value for value in values if value is not None])
    if not values:
        return None
    peak = reduce(or_, map(int, values)) if metric == _BITS else max(values)
    return len(values), round(total, 3) if total % 1 else float(total), peak


def merge(into: Summaries, more: Summaries) -> None:
    for device, summaries in more.items():
        known = into.setdefault(device, [])
        known += [None] * (len(summaries) - len(known))
        known[: len(summaries)] = map(_merged, metrics_of(device), known, summaries)


def _merged(metric: str, old: Summary | None, new: Summary | None) -> Summary | None:
    if not (old and new):
        return old or new
    (count, total, peak), (more, added, rival) = old, new
    if metric == _BITS:
        peak = int(peak) | int(rival)
    elif rival > peak:
        peak = rival
    total += added
    return count + more, round(total, 3) if total % 1 else total, peak


def value_of(metric: str, summary: Summary | None) -> int | float | None:
    """The one figure that stands for a period: a mean, except where that means nothing."""
    if summary is None:
        return None
    count, total, peak = summary
    if metric == "energy_mj":
        return total
    if metric in ("throttle_reasons", "ecc_corrected", "ecc_uncorrected"):
        return peak
    return round(total / count, 2)
