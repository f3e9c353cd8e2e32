"""How a signal or another thread ends the main loop."""

from __future__ import annotations

import abc
import contextlib
import os
import select
import threading


class Stop:
    """A pipe rather than an Event.

    An Event can deadlock in a signal handler, and before Python 3.11 its timeout follows the
    wall clock, so setting the clock back an hour would stop sampling for an hour.
    """

    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self._error: Exception | None = None

    def request(self, error: Exception | None = None) -> None:
        self._error = self._error or error
        with contextlib.suppress(BlockingIOError):
            os.write(self._write, b".")

    def requested_within(self, seconds: float) -> bool:
        """Raises the error that was given as the reason, if there was one."""
        readable, _, _ = select.select([self._read], [], [], seconds)
        if self._error is not None:
            raise self._error
        return bool(readable)


class Loop(abc.ABC):
    """A thread whose `_run` goes on until `_stop` is requested."""

    def __init__(self, name: str) -> None:
        self._stop = Stop()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self, patience: float) -> bool:
        """Returns False if its work is still under way."""
        self._stop.request()
        self._thread.join(patience)
        return not self._thread.is_alive()

    @abc.abstractmethod
    def _run(self) -> None: ...
