"""Where a job works, and how long that is kept."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import time
import zipfile
from pathlib import Path

from gpuledger_agent.errors import Final

KEEP_DAYS = 7
SOURCE = Path(__file__).absolute().parents[2]
"""The folder or zipapp that holds both of the agent's packages."""
_HELPERS = "gpuledger_torch"


class Folders:
    def __init__(self, home: Path, job_id: str) -> None:
        self._home = home
        self.root = home / "runs" / job_id
        self.work = self.root / "work"
        self.control = self.root / "control"
        self.library = self.root / "library"
        self.started = self.control / "started"

    def create(self) -> None:
        self.root.mkdir(mode=0o750, parents=True)
        self._lock = _lock(self.root)
        for folder in (self.work, self.control, self.library):
            folder.mkdir()

    def close(self) -> None:
        """Keeps only the job's own files. In `events.jsonl`, secrets are not masked."""
        for folder in (self.control, self.library):
            shutil.rmtree(folder, ignore_errors=True)
        self.touch()

    def touch(self) -> None:
        """The days for which it is kept count from now."""
        with contextlib.suppress(OSError):
            os.utime(self.root)

    def remove_expired(self) -> None:
        for folder in self.root.parent.iterdir():
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > KEEP_DAYS * 86400:
                    os.close(_lock(folder))  # fails if its job is running
                    shutil.rmtree(folder, ignore_errors=True)

    def copy_helpers(self) -> None:
        """A copy, so that the job sees nothing that lies beside it, and no upgrade."""
        if SOURCE.is_dir():
            skip = shutil.ignore_patterns("__pycache__")
            shutil.copytree(SOURCE / _HELPERS, self.library / _HELPERS, ignore=skip)
            return
        with zipfile.ZipFile(SOURCE) as archive:
            names = [name for name in archive.namelist() if name.startswith(f"{_HELPERS}/")]
            archive.extractall(self.library, names)

    def checkpoints(self, place: str) -> str:
        if not place or place.startswith(("s3://", "/")):
            return place
        if ".." in Path(place).parts:
            raise Final(f"The checkpoint place {place!r} leads out of the agent's folder.")
        return str(self._home / "checkpoints" / place)


def _lock(folder: Path) -> int:
    lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(lock)
        raise
    return lock
