"""Reusing a report that is too large to work out again for every click and every live update."""

import threading
from collections.abc import Callable, Hashable
from datetime import datetime, timedelta
from typing import Generic, TypeVar

LASTS = timedelta(seconds=30)

Report = TypeVar("Report")


class Reused(Generic[Report]):
    """Within one process. A small report is never kept, so it is always of this moment."""

    def __init__(self, is_large: Callable[[Report], bool]) -> None:
        self._is_large = is_large
        self._kept: dict[Hashable, tuple[datetime, Report]] = {}
        self._turn = threading.Lock()

    def get(self, key: Hashable, now: datetime, make: Callable[[], Report]) -> Report:
        """The report is shared between threads, so nothing may change it."""
        with self._turn:  # those who ask meanwhile wait for this one, and do not make their own
            self._kept = {k: kept for k, kept in self._kept.items() if abs(now - kept[0]) < LASTS}
            if key in self._kept:
                return self._kept[key][1]
            report = make()
            if self._is_large(report):
                self._kept[key] = (now, report)
            return report
