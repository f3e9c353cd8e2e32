"""Values that can be read in two ways, such as 01/02/2026, and how a file settles them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from billing.tables.text import BadCell

T = TypeVar("T")


class Ambiguous(BadCell):
    pass


@dataclass(frozen=True)
class Spellings(Generic[T]):
    readings: Callable[[str], Mapping[str, T]]
    """A text's value in each style that allows it. Raises BadCell when none does."""
    usual: Callable[[str], str | None]
    """The style that a text is taken to have, unless the file shows another."""
    doubt: Callable[[Mapping[str, T]], str]
    styles: Mapping[str, str]
    mangled: Callable[[str], bool] = lambda text: False
    """Whether, in a file that mixes styles, a spreadsheet may have made it of another value."""


class Convention(Generic[T]):
    """One file's style: the one chosen, or else the only one that its values prove."""

    def __init__(self, spellings: Spellings[T], chosen: str = "") -> None:
        self.spellings, self.chosen = spellings, chosen
        self.proven: set[str] = set()
        self.relied_on: set[str] = set()

    def observe(self, text: str) -> None:
        try:
            readings = self.spellings.readings(text)
        except BadCell:
            return
        if len(readings) == 1:
            self.proven.update(readings)

    @property
    def contradicted(self) -> bool:
        """A value was read in one style, and the file has since shown the other."""
        return any(self.proven - {style} for style in self.relied_on)

    def read(self, text: str) -> T:
        readings = self.spellings.readings(text)
        if self.chosen:
            if self.chosen not in readings:
                raise BadCell(f"is not written with {self.spellings.styles[self.chosen]}.")
            return readings[self.chosen]
        if len(self.proven) > 1 and self.spellings.mangled(text):
            styles = " and with ".join(self.spellings.styles.values())
            raise BadCell(
                f"may have been changed by a spreadsheet: the file has values with {styles}."
            )
        values = set(readings.values())
        if len(values) == 1:
            return values.pop()
        possible = self.proven or {self.spellings.usual(text) or ""} - {""}
        if len(possible) != 1:
            raise Ambiguous(self.spellings.doubt(readings))
        self.relied_on |= possible
        return readings[min(possible)]
