"""What the server hands to a new host: the agent as one file, its installer and its units."""

from __future__ import annotations

import functools
import importlib.metadata
import io
import re
import shlex
import zipfile
from pathlib import Path

from gpuledger_agent.transport import base_url

_PACKAGE = Path(__file__).parent

# Any Python can parse this, so an old one gets a plain message.
_MAIN = b"""\
import sys

if sys.version_info < (3, 9):
    sys.exit("gpuledger-agent needs Python 3.9 or later.")

import ctypes

# A zip has no cached bytecode. Compiling pynvml briefly takes more memory than the whole agent,
# so do it before anything else is loaded, then hand that memory back.
import pynvml

libc = ctypes.CDLL(None)
if hasattr(libc, "malloc_trim"):
    libc.malloc_trim(0)

import gpuledger_agent.__main__
"""


@functools.cache
def single_file() -> bytes:
    """A zipapp of the agent, gpuledger_torch and pynvml. The same sources give the same bytes."""
    binding = importlib.metadata.distribution("nvidia-ml-py").locate_file("pynvml.py")
    # pynvml goes in unchanged, so it opens with NVIDIA's copyright and licence notice.
    members = {"__main__.py": _MAIN, "pynvml.py": Path(str(binding)).read_bytes()}
    for path in [*_PACKAGE.rglob("*.py"), *_PACKAGE.with_name("gpuledger_torch").rglob("*.py")]:
        if path != Path(__file__) and path.parent != _PACKAGE / "client":
            members[path.relative_to(_PACKAGE.parent).as_posix()] = path.read_bytes()
    buffer = io.BytesIO()
    buffer.write(b"#!/usr/bin/env python3\n")
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(members.items()):
            member = zipfile.ZipInfo(name)  # dated 1980, whenever it is built
            member.external_attr = 0o644 << 16
            archive.writestr(member, content, zipfile.ZIP_DEFLATED)
    return buffer.getvalue()


def install_script(server_url: str) -> str:
    """Raises ValueError for an address that the agent would refuse."""
    server, unit = shlex.quote(_checked(server_url)), systemd_unit(server_url).rstrip()
    socket, job = _fill("gpuledger-job.socket").rstrip(), _fill("gpuledger-job@.service").rstrip()
    return _fill("install.sh", SERVER=server, UNIT=unit, SOCKET=socket, JOB=job)


def systemd_unit(server_url: str) -> str:
    """Raises ValueError for an address that the agent would refuse."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", _checked(server_url))
    escaped = escaped.replace("%", "%%").replace("$", "$$")
    return _fill("gpuledger-agent.service", SERVER=f'"{escaped}"')


def _checked(server_url: str) -> str:
    try:
        return base_url(server_url)
    except ValueError as error:
        raise ValueError(f"The server's address {error}.") from None


def _fill(template: str, **values: str) -> str:
    text = (_PACKAGE / "templates" / template).read_text(encoding="utf-8")
    return re.sub(r"@([A-Z]+)@", lambda match: values[match[1]], text)
