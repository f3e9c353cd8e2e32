"""Asks git which files are not ignored, since nothing else reads .gitignore exactly as it does."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import unicodedata
from pathlib import Path

from gpuledger_agent.errors import Final

_LIST = ("ls-files", "-z", "--cached", "--others", "--exclude-standard")
# A git hook sets these for its own repository.
_NOT_INHERITED = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


class Listing:
    """The files that git tracks or would add, and the folders on the way to them."""

    def __init__(self, folder: Path, names: bytes) -> None:
        self._keys: set[str] = set()
        for name in filter(None, names.split(b"\0")):
            path = folder / os.fsdecode(name)
            while path != folder and _key(path) not in self._keys:
                self._keys.add(_key(path))
                path = path.parent

    def __contains__(self, path: Path) -> bool:
        return _key(path) in self._keys

    def __bool__(self) -> bool:
        return bool(self._keys)


def _key(path: Path) -> str:
    """On macOS and Windows, git and the disk may spell one name in two ways."""
    key = unicodedata.normalize("NFC", str(path))
    return key.casefold() if sys.platform in ("darwin", "win32") else key


def check_readable(gitignore: Path) -> None:
    """Git says nothing of a file that it cannot read, and PowerShell's `>` writes UTF-16."""
    text = gitignore.read_bytes()
    if b"\0" in text or (b"\r" in text and b"\n" not in text):
        raise Final(
            f"git cannot read {gitignore}, so what it names would be uploaded. "
            "Save it as UTF-8, with LF or CRLF line ends."
        )


def in_repository(folder: Path) -> Listing:
    return Listing(folder, _git(folder, *_LIST))


def outside_repository(folder: Path) -> Listing:
    """An empty repository elsewhere lets git read the folder's .gitignore files."""
    with tempfile.TemporaryDirectory() as scratch:
        _git(folder, "init", "--quiet", "--bare", scratch)
        return Listing(folder, _git(folder, f"--git-dir={scratch}", "--work-tree=.", *_LIST))


def _git(folder: Path, *arguments: str) -> bytes:
    env = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=env, capture_output=True)
    except FileNotFoundError:
        raise Final(f"Install git: only it can tell which files in {folder} are ignored.") from None
    if done.returncode:
        why = " ".join(done.stderr.decode(errors="replace").split())
        raise Final(f"git cannot tell which files in {folder} are ignored: {why}")
    return done.stdout
