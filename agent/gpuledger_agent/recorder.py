"""Turns samples into spooled reports, on the server's time."""

from __future__ import annotations

import logging
import threading
from pathlib import Path

from gpuledger_agent import files, reports
from gpuledger_agent.clock import Clock, boot_id
from gpuledger_agent.limits import Json
from gpuledger_agent.spool import Spool
from gpuledger_agent.transport import Reply

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, spool: Spool, interval: float, note_path: Path) -> None:
        """The note lets a restart keep the server's time, or mend reports made without it."""
        self._spool = spool
        self._interval = interval
        self._note_path = note_path
        note = files.load_note(note_path)
        if not (boot_id() and note.get("boot_id") == boot_id()):
            note = {}
        boot_time, unchecked = note.get("boot_time"), note.get("first_unchecked")
        self._clock = Clock(boot_time if isinstance(boot_time, int) else None)
        self._first_unchecked = spool.first_of_run
        if isinstance(boot_time, int) and isinstance(unchecked, int):
            self._first_unchecked = min(unchecked, spool.first_of_run)
        self._lock = threading.Lock()  # a report is wholly before or wholly after a clock step
        self.clock_checked = False
        """Nothing may be sent until this is true, because until then reports can still change."""
        self._save_note()

    def record(self, samples: list[reports.Sample], spot_watcher: Json | None) -> None:
        with self._lock:
            times = self._clock.stamp([sample.uptime_ms for sample in samples])
            report = reports.build(
                samples,
                times,
                interval=self._interval,
                dropped=self._spool.dropped,
                spot_watcher=spot_watcher,
            )
            self._spool.add(report)

    def check_clock(self, reply: Reply) -> None:
        first, self.clock_checked = not self.clock_checked, True
        server_time = reply.server_time
        step = 0
        with self._lock:
            if server_time is not None:
                step = self._clock.correct(server_time, reply.asked, reply.answered, restamp=first)
            newest = self._spool.newest()
        if first or step:
            self._save_note()  # before any report moves or is sent, so that none moves twice
        if not step:
            return
        log.warning("Moved timestamps by %+.0f s to match the server's clock.", step / 1000)
        if first and newest is not None:
            for number in range(self._first_unchecked, newest + 1):
                if report := self._spool.read(number):
                    self._spool.replace(number, reports.shift(report, step))

    def _save_note(self) -> None:
        note: Json = {"boot_id": boot_id(), "boot_time": self._clock.boot_time}
        if not self.clock_checked:
            note["first_unchecked"] = self._first_unchecked
        files.remove(self._note_path)  # on a full disk, no note is better than an outdated one
        files.save_note(self._note_path, note)
