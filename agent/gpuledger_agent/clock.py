"""Timestamps that the server can trust, whatever the host's clock says or does."""

from __future__ import annotations

import time
from pathlib import Path

TOLERANCE_MS = 3_000
# After a step back of up to this much, stamps crawl forward until the clock overtakes them.
# A longer wait would leave the live view in the future, so then they step back too.
MAX_CRAWL_MS = 60_000
_YEAR_2000 = 946_684_800_000


def uptime_ms() -> int:
    """Never steps, and on Linux keeps counting while the machine is suspended."""
    if hasattr(time, "CLOCK_BOOTTIME"):
        return time.clock_gettime_ns(time.CLOCK_BOOTTIME) // 10**6
    return time.monotonic_ns() // 10**6  # Windows, where the client runs, has no clock_gettime


def uptime() -> float:
    return uptime_ms() / 1000


def boot_id() -> str | None:
    """Uptimes can be compared for as long as this stays the same."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return None


def now_ms() -> int:
    """The host's own clock, kept within the protocol's range even if it was never set."""
    return max(time.time_ns() // 10**6, _YEAR_2000)


class Clock:
    """Reads the host's clock once, counts uptime from there, and yields to the server."""

    def __init__(self, boot_time: int | None = None) -> None:
        """With the `boot_time` of an earlier run, it carries on from that one."""
        self.boot_time = time.time_ns() // 10**6 - uptime_ms() if boot_time is None else boot_time
        self._last_stamp = 0

    def stamp(self, uptimes: list[int]) -> list[int]:
        """Milliseconds since the epoch, rising within and between calls."""
        stamps = []
        for uptime in uptimes:
            self._last_stamp = max(self.boot_time + uptime, self._last_stamp + 1)
            stamps.append(self._last_stamp)
        return stamps

    def correct(self, server_time: int, asked: int, answered: int, *, restamp: bool) -> int:
        """Take in a server time read between two uptimes. Returns the step made, usually 0.

        `restamp` says that the caller will move every stamp given so far by that step.
        """
        earliest = self.boot_time + asked - TOLERANCE_MS
        latest = self.boot_time + answered + TOLERANCE_MS
        if earliest <= server_time <= latest:
            return 0
        step = server_time - (asked + answered) // 2 - self.boot_time
        self.boot_time += step
        if restamp or step < -MAX_CRAWL_MS:
            self._last_stamp += step
        return step
