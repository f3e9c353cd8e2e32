from collections.abc import Callable
from typing import Any

from django.conf import settings
from django.db import transaction
from django.db.models import QuerySet
from django.utils import timezone

from core.periods import to_seconds
from fleet.models import Host, HourRollup, MinuteRollup, SampleChunk

# Each statement commits by itself, so that ingest never waits long for SQLite's one writer.
_ROWS_AT_ONCE = 1000
_HOSTS_AT_ONCE = 100


def expire() -> None:
    now = timezone.now()
    raw_before = to_seconds(now - settings.GPULEDGER_RAW_RETENTION) * 1000
    minutes_before = to_seconds(now - settings.GPULEDGER_MINUTE_RETENTION) - MinuteRollup.SECONDS
    # By host, which is the order of the only index.
    hosts = list(Host.objects.order_by("pk").values_list("pk", flat=True))
    for first in range(0, len(hosts), _HOSTS_AT_ONCE):
        some = hosts[first : first + _HOSTS_AT_ONCE]
        chunks = SampleChunk.objects.filter(host__in=some, first_ms__lt=raw_before)
        _in_pieces(chunks.filter(last_ms__lt=raw_before), QuerySet.delete)
        minutes = MinuteRollup.objects.filter(host__in=some, start__lt=minutes_before)
        _in_pieces(minutes, QuerySet.delete)
        if keep := settings.GPULEDGER_HOUR_RETENTION:
            hours_before = to_seconds(now - keep) - HourRollup.SECONDS
            hours = HourRollup.objects.filter(host__in=some, start__lt=hours_before)
            _in_pieces(hours.exclude(data=b""), lambda piece: piece.update(data=b""))


def _in_pieces(rows: QuerySet[Any], remove: Callable[[QuerySet[Any]], object]) -> None:
    while ids := list(rows.values_list("id", flat=True)[:_ROWS_AT_ONCE]):
        with transaction.atomic():
            remove(rows.model.objects.filter(id__in=ids))
