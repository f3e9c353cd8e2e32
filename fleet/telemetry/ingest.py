"""Storing a batch of reports, in a number of queries that does not grow with it."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from typing import TypeVar

from django.conf import settings
from django.utils import timezone

from core.periods import DAY, HOUR, from_seconds, to_seconds
from fleet import cost_facts
from fleet.models import (
    Host,
    HourRollup,
    Instance,
    InstanceState,
    MinuteRollup,
    SampleChunk,
    XidEvent,
)
from fleet.telemetry import latest, packing, rollups
from fleet.telemetry.protocol import Report

Rollup = TypeVar("Rollup", MinuteRollup, HourRollup)
Key = tuple[int, int]
"""A host's id and a time."""

# The meter's next regular pass covers anything more recent.
_LATE = timedelta(minutes=1)


def store(reports: dict[int, list[Report]]) -> None:
    """Call this in a transaction. Storing a report again changes nothing."""
    # Locked in one order, because rollups are read, changed and written back.
    hosts = list(Host.objects.filter(pk__in=reports).order_by("pk").select_for_update(no_key=True))
    fresh = _without_repeats(reports)
    fresh_by_host = {host: fresh[host.pk] for host in hosts if host.pk in fresh}
    stored = latest.update(fresh_by_host)
    batch = [
        (host, report, _columns(report, host, stored.gpu_ids))
        for host, host_reports in fresh_by_host.items()
        for report in host_reports
    ]
    SampleChunk.objects.bulk_create(
        (
            SampleChunk(
                host=host,
                first_ms=report.times[0],
                last_ms=report.times[-1],
                data=packing.pack_samples(report.times, columns),
            )
            for host, report, columns in batch
        ),
        ignore_conflicts=True,
    )
    XidEvent.objects.bulk_create(
        (
            XidEvent(
                host=host, gpu_uuid=x.gpu_uuid or "", at=from_seconds(x.time / 1000), code=x.code
            )
            for host, report, _ in batch
            for x in report.xids
        ),
        ignore_conflicts=True,
    )
    # Suspect samples are kept raw, as evidence, but count as unmeasured.
    _roll_up(
        [
            (
                host,
                report,
                {d: c for d, c in columns.items() if (d, report.times[0]) not in stored.suspect},
            )
            for host, report, columns in batch
        ]
    )
    _remeter_where_late(fresh_by_host, timezone.now())


def _without_repeats(reports: dict[int, list[Report]]) -> dict[int, list[Report]]:
    firsts = {report.times[0] for sent in reports.values() for report in sent}
    stored = SampleChunk.objects.filter(host__in=reports, first_ms__in=firsts)
    known = set(stored.values_list("host", "first_ms"))
    fresh = defaultdict(list)
    for host_id, sent in reports.items():
        for report in sorted(sent, key=lambda report: report.times[0]):
            if (host_id, report.times[0]) not in known:
                known.add((host_id, report.times[0]))
                fresh[host_id].append(report)
    return fresh


def _columns(report: Report, host: Host, gpu_ids: dict[tuple[int, str], int]) -> packing.Columns:
    columns = {packing.HOST: [getattr(report.host, metric) for metric in packing.HOST_METRICS]}
    for gpu in report.gpus:
        series = [getattr(gpu.series, metric) for metric in packing.GPU_METRICS]
        columns[gpu_ids[host.pk, latest.uuid_of(gpu, host)]] = series
    return columns


def _roll_up(batch: list[tuple[Host, Report, packing.Columns]]) -> None:
    hour_keys = {
        (host.pk, second // HOUR * HOUR)
        for host, report, _ in batch
        for time_ms in report.times
        for second in (rollups.covered_seconds(time_ms, report.interval).start, time_ms // 1000)
    }
    minute_keys = {(h.pk, ms // 60_000 * 60) for h, report, _ in batch for ms in report.times}
    hour_rows, minute_rows = _load(HourRollup, hour_keys), _load(MinuteRollup, minute_keys)
    hours: dict[int, dict[int, rollups.Hour]] = defaultdict(dict)
    for (host_id, start), row in hour_rows.items():
        hours[host_id][start] = rollups.Hour(packing.unpack_seconds(row.seen), row.activity)
    by_hour = {key: packing.unpack_summaries(row.data) for key, row in hour_rows.items()}
    by_minute = {key: packing.unpack_summaries(row.data) for key, row in minute_rows.items()}

    busy = settings.GPULEDGER_BUSY_PERCENT
    raw_from_ms = to_seconds(timezone.now() - settings.GPULEDGER_RAW_RETENTION) * 1000
    for host, report, columns in batch:
        new = rollups.count_activity(hours[host.pk], report.times, report.interval, columns, busy)
        # Its neighbours may have covered all its seconds. That marks it as a resend only if it is
        # so old that its raw samples, which would have told, may have expired.
        if new or report.times[-1] >= raw_from_ms:
            for minute, summaries in rollups.summarise_minutes(report.times, columns):
                rollups.merge(by_minute[host.pk, minute], summaries)
                rollups.merge(by_hour[host.pk, minute // HOUR * HOUR], summaries)

    for (host_id, start), row in hour_rows.items():
        row.seen = packing.pack_seconds(hours[host_id][start].seen)
        row.data = packing.pack_summaries(by_hour[host_id, start])
    for key, minute_row in minute_rows.items():
        minute_row.data = packing.pack_summaries(by_minute[key])
    _save(HourRollup, hour_rows.values(), ["data", "seen", "activity"])
    _save(MinuteRollup, (minute_rows[key] for key in minute_rows if by_minute[key]), ["data"])


def _load(model: type[Rollup], keys: Collection[Key]) -> dict[Key, Rollup]:
    near = model.objects.filter(host__in={k[0] for k in keys}, start__in={k[1] for k in keys})
    found = {(row.host_id, row.start): row for row in near}
    return {key: found.get(key) or model(host_id=key[0], start=key[1]) for key in sorted(keys)}


def _save(model: type[Rollup], rows: Iterable[Rollup], fields: list[str]) -> None:
    model.objects.bulk_create(
        (
            model(host_id=row.host_id, start=row.start, **{f: getattr(row, f) for f in fields})
            for row in rows
        ),
        update_conflicts=True,
        unique_fields=["host", "start"],
        update_fields=fields,
    )


def _remeter_where_late(reports: dict[Host, list[Report]], now: datetime) -> None:
    on_time_from = max(to_seconds(now - _LATE), to_seconds(now) // DAY * DAY)
    machines = Instance.objects.filter(pk__in=[host.instance_id for host in reports])
    # These have no next regular pass.
    ended = set(machines.exclude(state=InstanceState.RUNNING).values_list("pk", flat=True))
    for host, sent in reports.items():
        first = rollups.covered_seconds(sent[0].times[0], sent[0].interval).start
        if host.instance_id and (first < on_time_from or host.instance_id in ended):
            cost_facts.changed([host.instance_id], from_seconds(first))
