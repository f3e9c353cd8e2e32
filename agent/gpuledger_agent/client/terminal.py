"""Prints text that others wrote, without letting it give orders to the terminal."""

from __future__ import annotations

import re
import sys
import unicodedata
from collections.abc import Sequence
from typing import TextIO

# Controls, invisible marks such as those that reverse text, line breaks and undecodable bytes.
_UNSAFE = {"Cc", "Cf", "Cs", "Zl", "Zp"}
# Colours, and what progress bars use: up a line, and erase the line.
_LOG_CONTROLS = re.compile(r"(\x1b\[[0-9;]{0,64}[mAK])|[\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f]")
_UNFINISHED = re.compile(r"\x1b(\[[0-9;]{0,64})?\Z")


def plain(text: object) -> str:
    """One line, with anything unsafe spelled out as Python would."""
    return "".join(
        _spelled(letter) if unicodedata.category(letter) in _UNSAFE else letter
        for letter in str(text)
    )


def _spelled(letter: str) -> str:
    return letter.encode("unicode_escape").decode()


def say(*lines: str) -> None:
    """For the person, so on stderr: stdout is for what a script would read."""
    for line in lines:
        print(plain(line), file=sys.stderr, flush=True)


def table(rows: Sequence[Sequence[object]]) -> str:
    cells = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells)]
    padded = ([cell + " " * (to - _width(cell)) for cell, to in zip(row, widths)] for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(letter) in "WF" for letter in text)
    return len(text) + wide - sum(unicodedata.combining(letter) > 0 for letter in text)


def size(count: int) -> str:
    if count < 1024:
        return f"{count} B"
    return f"{count / 1024:.1f} KB" if count < 1024**2 else f"{count / 1024**2:,.1f} MB"


class LogWriter:
    """Writes a log that comes in pieces, which may end in the middle of a colour code."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._held = stream, ""

    def write(self, piece: str) -> None:
        text = self._held + piece
        cut = unfinished.start() if (unfinished := _UNFINISHED.search(text)) else len(text)
        self._held = text[cut:]
        self._stream.write(_LOG_CONTROLS.sub(lambda it: it[1] or _spelled(it[0]), text[:cut]))
        self._stream.flush()
