"""Fits values to the server's protocol, so that one odd value never costs a whole report."""

from __future__ import annotations

import re
from typing import Any

Json = dict[str, Any]

MAX_GPUS = 64
MAX_MIG_DEVICES = 64
MAX_PROCESSES = 256
MAX_XIDS = 1000
MAX_COUNT = 2**31 - 1


def count(value: int | None) -> int | None:
    return value if value is not None and 0 <= value <= MAX_COUNT else None


def reading(value: float | None) -> float | None:
    return value if value is not None and 0 <= value < 2**63 else None


def mib(size: int | None) -> int | None:
    return None if size is None else count(size >> 20)


def text(value: str | None, length: int = 200) -> str | None:
    if value is None:
        return None
    # The round trip replaces lone surrogates, which stand for undecodable bytes from the OS.
    return value.replace("\0", "").encode(errors="replace").decode()[:length]


def uuid(value: str | None) -> str | None:
    return re.sub(r"[^A-Za-z0-9_.:-]", "_", value)[:100] if value else None


def address(value: str) -> str:
    return value if re.fullmatch(r"[A-Za-z0-9_.:-]{1,200}", value) else ""


def problem(code: str, message: str) -> Json:
    return {"code": code, "message": text(message, 1000)}
