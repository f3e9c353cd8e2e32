"""Hides a run's secrets in what it prints."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote

MASK = b"***"
# torchrun puts the rank before each line, so a key of several lines never comes out whole.
_SHORTEST_LINE = 16


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {form.encode() for secret in secrets for form in _forms(secret) if form.strip()}
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms)) or b"(?!)")
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """Holds back an ending that could be the start of a secret."""
        data = self._held + data
        if not self._forms:
            return data
        cut = self._unfinished(data, 0)
        for match in self._pattern.finditer(data):
            if match.start() < cut < match.end():
                cut = self._unfinished(data, match.end())
        self._held = data[cut:]
        return self._pattern.sub(MASK, data[:cut])

    def flush(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(MASK, held)

    def text(self, text: str) -> str:
        return self._pattern.sub(MASK, text.encode(errors="replace")).decode()

    def json_line(self, line: bytes) -> bytes:
        """Only strings are masked, so that a secret of digits cannot spoil a time or a step."""
        try:
            value = json.loads(line)
            masked = self._strings(value)
            return line if masked == value else json.dumps(masked).encode()
        except (ValueError, RecursionError):
            return self._pattern.sub(MASK, line)

    def _strings(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.text(key): self._strings(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._strings(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _unfinished(self, data: bytes, earliest: int) -> int:
        """Where a secret may have begun that runs past the end of `data`."""
        found = len(data)
        for form in self._forms:
            place = max(earliest, len(data) - len(form) + 1)
            while (place := data.find(form[:1], place, found)) >= 0:
                if form.startswith(data[place:]):
                    found = place
                place += 1
        return found


def _forms(secret: str) -> list[str]:
    """As it is, and as programs commonly quote it."""
    secret = secret.strip()
    lines = [line for line in secret.splitlines() if len(line) >= _SHORTEST_LINE]
    return [secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe=""), *lines]
