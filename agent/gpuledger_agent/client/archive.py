"""A folder's code as a tar.gz, within the limits that the server would enforce."""

from __future__ import annotations

import io
import stat
import tarfile
from collections import Counter
from typing import Any

from gpuledger_agent.client.folder import Entry, Folder
from gpuledger_agent.client.terminal import size
from gpuledger_agent.errors import Final

MOST_BYTES = 50 * 1024**2
MOST_UNPACKED = 500 * 1024**2
MOST_FILES = 20_000
_NAMED = 5
_ADVICE = "Leave data and checkpoints out with .gitignore or --exclude, or use --git."


class _Full(Exception):
    pass


class _Bounded(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MOST_BYTES:
            raise _Full
        return super().write(data)


def pack(folder: Folder) -> bytes:
    files = folder.files
    if not files:
        raise Final(f"{folder.root} has no files to upload. To run without any, add --no-code.")
    if max(len(files), len(folder.entries) - len(files)) > MOST_FILES:
        raise _too_many(folder)
    if sum(entry.size for entry in files.values()) > MOST_UNPACKED:
        raise _too_large(folder, f"{size(MOST_UNPACKED)} before packing")
    packed = _Bounded()
    try:
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6, encoding="utf-8") as tar:
            for name, entry in sorted(folder.entries.items()):
                _add(tar, name, entry)
    except _Full:
        raise _too_large(folder, f"{size(MOST_BYTES)} when packed") from None
    return packed.getvalue()


def _add(tar: tarfile.TarFile, name: str, entry: Entry) -> None:
    # With ./ the server keeps a lone top folder, which it would otherwise take for a wrapper.
    member = tarfile.TarInfo(f"./{name}")
    member.mode = 0o755 if entry.mode & stat.S_IXUSR else 0o644
    if entry.is_folder or entry.link:
        member.type = tarfile.SYMTYPE if entry.link else tarfile.DIRTYPE
        member.linkname = entry.link
        tar.addfile(member)
    else:
        content = entry.path.read_bytes()  # at once, since its size may have changed meanwhile
        member.size = len(content)
        tar.addfile(member, io.BytesIO(content))


def _too_large(folder: Folder, limit: str) -> Final:
    sizes = Counter({name: entry.size for name, entry in folder.files.items()})
    largest = ", ".join(f"{name} ({size(count)})" for name, count in sizes.most_common(_NAMED))
    return Final(f"{folder.root} is over {limit}. Its largest files: {largest}. {_ADVICE}")


def _too_many(folder: Folder) -> Final:
    counts = Counter(name.split("/")[0] if "/" in name else "." for name in folder.entries)
    fullest = ", ".join(f"{name}/ ({count:,})" for name, count in counts.most_common(_NAMED))
    limit = f"{MOST_FILES:,} files or folders"
    return Final(f"{folder.root} has over {limit}. Most are in: {fullest}. {_ADVICE}")
