"""A pool's readings against their targets, and its size with the decisions that changed it."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from statistics import fmean
from typing import Any

from django.http import HttpRequest

from core.pages.charts import Chart, Series
from fleet.pages import charts as fleet_charts
from training.models import Pool, PoolDecision

# A pool is sampled once a minute, which is too seldom for the shortest of the fleet's ranges.
RANGES = {name: span for name, span in fleet_charts.RANGES.items() if span >= timedelta(hours=1)}
_DEFAULT_RANGE = "6h"
MOST_POINTS = 360
_MINUTE_MS = 60_000
_AIM = ("dashed-steps", "muted")
_MARKS = {
    PoolDecision.Action.SCALE_UP: ("Scaled up", "rises", "series-1"),
    PoolDecision.Action.SCALE_DOWN: ("Scaled down", "falls", "series-2"),
}


def chosen_range(request: HttpRequest) -> dict[str, Any]:
    asked = request.GET.get("range", "")
    return {"ranges": RANGES, "range": asked if asked in RANGES else _DEFAULT_RANGE}


def of(pool: Pool, span: timedelta, now: datetime) -> list[Chart]:
    """The first is its size."""
    width = max(_MINUTE_MS, span // timedelta(milliseconds=MOST_POINTS))
    buckets = _buckets(pool, now - span, width)
    times, x_range = list(buckets), [_ms(now - span), _ms(now)]

    def means(name: str) -> list[float | None]:
        known = ([v for s in b if (v := getattr(s, name)) is not None] for b in buckets.values())
        return [round(fmean(values), 1) if values else None for values in known]

    def lasts(name: str) -> list[float | None]:
        return [getattr(bucket[-1], name) if bucket else None for bucket in buckets.values()]

    size = [Series("Ready", times, lasts("ready"), "steps")]
    use = [Series("Utilization", times, means("utilization"), "area")]
    depth = [Series("Queue depth", times, means("queue_depth"), "area")]
    aim = "Target" if pool.is_cloud else "Hosts"
    size.append(Series(aim, times, targets := lasts("target_size"), *_AIM))
    size += _marks(pool, now - span, width)
    if pool.is_cloud and pool.fixed_size is None:
        use.append(Series("Target", times, [pool.target_utilization] * len(times), *_AIM))
        each = pool.target_queue_depth
        allowed = [None if machines is None else machines * each for machines in targets]
        depth.append(Series(f"Target, at {each:,} each", times, allowed, *_AIM))
    return [
        Chart("size", "Machines", "", size, x_range, counts=True),
        Chart("utilization", "Utilization", "%", use, x_range, y_max=100),
        Chart("depth", "Queue depth", "", depth, x_range, counts=True),
    ]


def _ms(moment: datetime) -> int:
    return int(moment.timestamp() * 1000)


def _buckets(pool: Pool, start: datetime, width: int) -> dict[int, list[Any]]:
    """In time order, with an empty one in each silence, so that the lines break there."""
    buckets = defaultdict(list)
    columns = ("at", "utilization", "queue_depth", "ready", "target_size")
    for sample in pool.samples.filter(at__gt=start).values_list(*columns, named=True):
        buckets[_ms(sample.at) // width * width].append(sample)
    for earlier, later in pairwise(list(buckets)):
        if later - earlier > width:
            buckets[earlier + width] = []
    return dict(sorted(buckets.items()))


def _marks(pool: Pool, start: datetime, width: int) -> Iterator[Series]:
    """Of each kind, the last in each bucket."""
    made = pool.decisions.filter(at__gt=start, action__in=_MARKS).order_by("id")
    kept: dict[str, dict[int, int]] = defaultdict(dict)
    for action, at, size in made.values_list("action", "at", "target_size"):
        kept[action][_ms(at) // width * width] = size
    for action, (name, style, colour) in _MARKS.items():
        if sizes := kept[action]:
            yield Series(name, list(sizes), list(sizes.values()), style, colour)
