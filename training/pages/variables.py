"""Variables as NAME=value lines. No error quotes a line, which may be a secret."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from django import forms
from django.core.exceptions import ValidationError

from training.models.runs import validate_variables

_LINE = re.compile(r"(?:export\s+)?([A-Za-z_][A-Za-z0-9_]*)\s*=\s*(.*)")


def _lines(text: str) -> Iterator[tuple[int, str, str]]:
    """Each line's number, name and value. One that is not NAME=value has no name."""
    for number, line in enumerate(map(str.strip, re.split(r"\r\n?|\n", text)), 1):
        if match := _LINE.fullmatch(line):
            yield number, match[1], _unquoted(match[2])
        elif line and not line.startswith("#"):
            yield number, "", line


def _unquoted(value: str) -> str:
    if re.fullmatch(r"'[^']*'", value):
        return value[1:-1]
    if len(value) > 1 and value[0] == value[-1] == '"':
        with suppress(ValueError):  # which half a surrogate pair is too
            return str(json.loads(value).encode().decode())
        return value[1:-1]
    return value


def written(variables: Mapping[str, str]) -> str:
    def quoted(value: str) -> str:
        plain = value.isprintable() and value == value.strip() == _unquoted(value)
        return value if plain else json.dumps(value, ensure_ascii=False)

    return "\n".join(f"{name}={quoted(value)}" for name, value in variables.items())


def values_in(text: str) -> list[str]:
    return [value for _, _, value in _lines(text)]


def _is_bare_value(name: str, value: str) -> bool:
    """Base64 ends in = or ==, so a key that is pasted alone looks like a name."""
    return not name or (not value.strip("=") and (bool(value) or not name.isupper()))


class VariablesField(forms.CharField):
    def __init__(self, *, placeholder: str, **kwargs: Any) -> None:
        attrs = {"rows": 3, "class": "code", "placeholder": placeholder}
        attrs |= {"spellcheck": "false", "autocapitalize": "off", "autocomplete": "off"}
        super().__init__(required=False, strip=False, widget=forms.Textarea(attrs), **kwargs)

    def prepare_value(self, value: Any) -> Any:
        return written(value) if isinstance(value, dict) else value

    def clean(self, value: Any) -> dict[str, str]:
        found: dict[str, str] = {}
        for number, name, text in _lines(super().clean(value)):
            if problem := self._problem(name, text) or (name in found and "repeats a name"):
                raise ValidationError(f"Line {number} {problem}.")
            found[name] = text
        validate_variables(found)
        return found

    def _problem(self, name: str, value: str) -> str:
        return "" if name else "is not NAME=value"


class SecretsField(VariablesField):
    """Shows only the names again, so that no value is ever in a page, and none is forgotten."""

    def prepare_value(self, value: Any) -> str:
        names = value or []
        if isinstance(value, str):
            names = [name for _, name, text in _lines(value) if not _is_bare_value(name, text)]
        return "\n".join(f"{name}=" for name in names)

    def _problem(self, name: str, value: str) -> str:
        if _is_bare_value(name, value):
            return "is not NAME=value"
        return "" if value else "has no value. Type it after the =, or remove the line"
