"""Whether GPUs are idle, and since when. A doubt is never taken for idleness."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from functools import reduce
from operator import or_

from django.conf import settings
from django.db.models import Case, Q, QuerySet, When

from core.periods import HOUR
from fleet.models import Gpu, HourRollup, MinuteRollup
from fleet.models.gpus import Reading
from fleet.telemetry import packing
from fleet.telemetry.rollups import Hour

# A loaded host's agent can miss a tick or two, and no work hides in so short a gap.
LONGEST_GAP_S = 10


def is_idle(gpu: Gpu, now: datetime) -> bool | None:
    """By its latest reading. None if that is missing, stale or suspect."""
    utilization = gpu.latest.get("utilization")
    if utilization is None or gpu.suspect or gpu.fresh_until <= now:
        return None
    return bool(utilization < settings.GPULEDGER_BUSY_PERCENT)


def of_each(gpus: QuerySet[Gpu], now: datetime) -> list[tuple[int, int | None, bool | None]]:
    """Each GPU's id, its instance's id and `is_idle`, without loading all their readings."""
    believed = Case(When(suspect="", fresh_until__gt=now, then=Reading("utilization")))
    busy_from = settings.GPULEDGER_BUSY_PERCENT
    return [
        (pk, instance_id, None if utilization is None else utilization < busy_from)
        for pk, instance_id, utilization in gpus.values_list("pk", "host__instance", believed)
    ]


def idle_since(
    gpus: Mapping[int, Collection[int]], until: Mapping[int, int], earliest: int
) -> dict[int, int]:
    """From when each host's GPUs were all measured and idle, up to its time in `until`.

    Looks no further back than `earliest`, or the start of that hour.
    """
    hours: dict[int, dict[int, Hour]] = defaultdict(dict)
    rows = HourRollup.objects.filter(host__in=gpus, start__gt=earliest - HOUR)
    for host, start, seen, activity in rows.values_list("host", "start", "seen", "activity"):
        hours[host][start] = Hour(packing.unpack_seconds(seen), activity)
    since, last_busy = {}, {}
    for host, ids in gpus.items():
        since[host] = measured_since(hours[host], ids, until[host])
        busy = [start for start, hour in hours[host].items() if _was_busy(hour)]
        if busy and max(busy) + HOUR > since[host]:
            last_busy[host] = max(busy)
    for host, end in _ends_of_work(last_busy).items():
        since[host] = min(max(since[host], end), until[host])
    return since


def measured_since(hours: Mapping[int, Hour], gpu_ids: Collection[int], until: int) -> int:
    """The end of the last gap in a host's samples, or of the last hour with one not believed.

    Each GPU's seconds are counted by the hour, so a doubt about any of them spoils its hour.
    """
    first = until // HOUR * HOUR + HOUR
    while (hour := hours.get(first - HOUR)) and all(
        hour.activity.get(str(gpu), (0, 0))[1] >= hour.seen.bit_count() for gpu in gpu_ids
    ):
        first -= HOUR
    if first > until:
        return until
    seen = sum(hours[start].seen << start - first for start in range(first, until + 1, HOUR))
    missing = ~seen & (1 << until - first) - 1
    too_long = reduce(int.__and__, (missing << shift for shift in range(LONGEST_GAP_S + 1)))
    return first + too_long.bit_length()


def _was_busy(hour: Hour) -> bool:
    return any(busy for busy, _ in hour.activity.values())


def _ends_of_work(busy_hours: Mapping[int, int]) -> dict[int, int]:
    """For each host, the end of that hour's last busy minute. Without minutes, the hour's end."""
    if not busy_hours:
        return {}
    hosts_by_hour = defaultdict(list)
    for host, hour in busy_hours.items():
        hosts_by_hour[hour].append(host)
    wanted = [
        Q(host__in=hosts, start__gte=t, start__lt=t + HOUR) for t, hosts in hosts_by_hour.items()
    ]
    ends = {}
    minutes = MinuteRollup.objects.filter(reduce(or_, wanted)).order_by("-start")
    for host, start, data in minutes.values_list("host", "start", "data"):
        if host not in ends and _peaked(packing.unpack_summaries(data)):
            ends[host] = start + MinuteRollup.SECONDS
    return {host: ends.get(host, hour + HOUR) for host, hour in busy_hours.items()}


def _peaked(summaries: packing.Summaries) -> bool:
    utilization: Sequence[packing.Summary | None] = [
        metrics[0] for device, metrics in summaries.items() if device != packing.HOST
    ]
    return any(summary[2] >= settings.GPULEDGER_BUSY_PERCENT for summary in utilization if summary)
