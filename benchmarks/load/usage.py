"""The CPU time and memory of a set of processes, some of which come and go."""

import statistics
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

Members = Callable[[], Iterable[tuple[str, int]]]
"""Gives each process's part, such as `web`, and its id."""


def family(part: str, pid: int) -> list[tuple[str, int]]:
    return [(part, pid), *((part, child.pid) for child in psutil.Process(pid).children(True))]


class Usage:
    """Counts from entering the block to leaving it."""

    def __init__(self, members: Members) -> None:
        self._members, self._done = members, threading.Event()
        self._first: dict[tuple[str, int], float] = {}
        self._last: dict[tuple[str, int], float] = {}
        self._watcher = threading.Thread(target=self._watch)
        self._loops: list[float] = []
        self.memory_bytes = 0
        """Proportional set size at the end, so that what processes share counts once."""

    def __enter__(self) -> "Usage":
        self._read()
        self._first = dict(self._last)
        self._watcher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._watcher.join()
        self._read()
        for _, pid in self._last:
            with suppress(psutil.Error):
                self.memory_bytes += psutil.Process(pid).memory_full_info().pss

    @property
    def cpu_seconds(self) -> dict[str, float]:
        parts: Counter[str] = Counter()
        for member, seconds in self._last.items():
            parts[member[0]] += seconds - self._first.get(member, 0)
        return dict(parts)

    @property
    def pace(self) -> str:
        """A virtual machine's speed follows its neighbours, so figures are set beside this."""
        return f"while a fixed loop took {1000 * statistics.fmean(self._loops):.1f} ms"

    def _watch(self) -> None:
        while not self._done.wait(2):
            self._read()
            began = time.thread_time()
            sum(number * number for number in range(100_000))
            self._loops.append(time.thread_time() - began)

    def _read(self) -> None:
        for part, pid in self._members():
            with suppress(psutil.Error):
                times = psutil.Process(pid).cpu_times()
                self._last[part, pid] = times.user + times.system
