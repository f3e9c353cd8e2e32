"""How samples and rollups are stored. Released rows must stay readable, so only add formats."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import msgspec
from isal import isal_zlib

_FORMAT = b"\x01"

HOST = 0
"""Stands where a GPU's id would, for the host's own readings."""

# Stored by position: append, never reorder.
GPU_METRICS = (
    "utilization",
    "memory_utilization",
    "memory_used_mib",
    "power_w",
    "energy_mj",
    "temperature_c",
    "sm_clock_mhz",
    "memory_clock_mhz",
    "throttle_reasons",
    "ecc_corrected",
    "ecc_uncorrected",
)
HOST_METRICS = ("cpu_percent", "memory_used_mib")

Column = list[int | float | None]
Columns = dict[int, Sequence[Column]]
"""For each device, a column for each of its metrics."""
Summary = tuple[int, float, int | float]
"""The count, the sum and the greatest value. For throttle reasons, the last is every bit seen."""
Summaries = dict[int, list[Summary | None]]


def metrics_of(device: int) -> tuple[str, ...]:
    return HOST_METRICS if device == HOST else GPU_METRICS


def pack_samples(times: list[int], columns: Columns) -> bytes:
    steps = [times[0], *(later - earlier for earlier, later in pairwise(times))]
    return _pack((steps, columns))


def unpack_samples(data: bytes | memoryview) -> tuple[list[int], Columns]:
    steps, columns = _unpack(data, tuple[list[int], Columns])
    return list(accumulate(steps)), columns


def pack_summaries(summaries: Summaries) -> bytes:
    return _pack(summaries)


def unpack_summaries(data: bytes | memoryview) -> Summaries:
    return _unpack(data, Summaries) if data else {}


def pack_seconds(bits: int) -> bytes:
    return _deflate(bits.to_bytes(450, "little"))


def unpack_seconds(data: bytes | memoryview) -> int:
    return int.from_bytes(_inflate(data), "little") if data else 0


def pack_body(body: bytes) -> bytes:
    return _deflate(body)


def unpack_body(data: bytes | memoryview) -> bytes:
    """A report in the inbox may also be just as it was sent."""
    return _inflate(data) if bytes(data[:1]) == _FORMAT else bytes(data)


def _pack(value: object) -> bytes:
    # Short decimal text deflates better than binary floats.
    return _deflate(msgspec.json.encode(value))


def _unpack(data: bytes | memoryview, kind: Any) -> Any:
    return msgspec.json.decode(_inflate(data), type=kind)


def _deflate(data: bytes) -> bytes:
    # zlib's format. On readings this is as small as zlib's own, in a fifth of the time.
    return _FORMAT + isal_zlib.compress(data, 1)


def _inflate(data: bytes | memoryview) -> bytes:
    if bytes(data[:1]) != _FORMAT:
        raise ValueError("These samples were written by a newer release of GPU Ledger.")
    return isal_zlib.decompress(data[1:])
