"""Reusing a report that is too large to work out again for every click and every live update."""

import logging
import threading
from collections.abc import Callable, Hashable
from datetime import datetime, timedelta
from typing import Generic, TypeVar

from django.db import connection

logger = logging.getLogger(__name__)

LASTS = timedelta(seconds=30)
RENEWED_AFTER = timedelta(seconds=20)

Report = TypeVar("Report")


class Reused(Generic[Report]):
    """Within one process. A small report is never kept, so it is always of this moment."""

    def __init__(self, is_large: Callable[[Report], bool], *, renews: bool = False) -> None:
        """If it `renews`, a report in use is made again beforehand, so that nobody waits for it."""
        self._is_large, self._renews = is_large, renews
        self._kept: dict[Hashable, tuple[datetime, Report]] = {}
        self._in_the_making: set[Hashable] = set()
        self._changed = threading.Condition()

    def get(self, key: Hashable, now: datetime, make: Callable[[], Report]) -> Report:
        """The report is shared between threads, so nothing may change it."""
        with self._changed:
            self._kept = {k: kept for k, kept in self._kept.items() if abs(now - kept[0]) < LASTS}
            # Those who ask meanwhile wait for one report, and do not each make their own.
            self._changed.wait_for(lambda: key in self._kept or key not in self._in_the_making)
            if key in self._kept:
                made_at, report = self._kept[key]
                if self._renews and now - made_at > RENEWED_AFTER:
                    self._start_renewing(key, now, make)
                return report
            self._in_the_making.add(key)
        return self._make(key, now, make)

    def _make(self, key: Hashable, now: datetime, make: Callable[[], Report]) -> Report:
        try:
            report = make()
            with self._changed:
                if self._is_large(report):
                    self._kept[key] = (now, report)
                else:
                    self._kept.pop(key, None)
            return report
        finally:
            with self._changed:
                self._in_the_making.remove(key)
                self._changed.notify_all()

    def _start_renewing(self, key: Hashable, now: datetime, make: Callable[[], Report]) -> None:
        def renew() -> None:
            try:
                self._make(key, now, make)
            except Exception:
                logger.exception("Could not renew a report")
            finally:
                connection.close()

        if key not in self._in_the_making:
            threading.Thread(target=renew, name="renewal", daemon=True).start()
            self._in_the_making.add(key)
