"""Numbers and dollars as spreadsheets write them: 1.5E-7, $1,234.50, 1.234,50 and (12.00)."""

import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal

from billing.tables.conventions import Convention, Spellings
from billing.tables.text import BadCell, Typed, clean

POINT, COMMA = "point", "comma"
MARKS = {POINT: "a decimal point", COMMA: "a decimal comma"}

_DOLLARS = re.compile(r"US ?\$|\$ ?US|USD|\$", re.IGNORECASE)
_CURRENCY_CODE = re.compile(r"(?:[A-Z]{3}|[A-Z]{1,2}\$) ?[-\d., ]+|[-\d., ]+ ?[A-Z]{3}")
_SIGNED = re.compile(r"\+?(?P<plus>[\d.,].*[\d.]|\d)|-(.+)|(.+)-|\((.+)\)")
_DASHES = str.maketrans("−–’", "--'")


def _form(mark: str, thousands: str) -> re.Pattern[str]:
    grouped = rf"[1-9]\d{{0,2}}(?P<by>[{thousands} '])\d{{3}}(?:(?P=by)\d{{3}})*"
    plain = rf"(?:\d+(?:{mark}\d*)?|{mark}\d+)(?:[eE][-+]?\d{{1,3}})?"
    return re.compile(rf"{grouped}(?:{mark}\d*)?|{plain}", re.ASCII)


_FORMS = {POINT: _form(r"\.", ","), COMMA: _form(",", ".")}


def readings(text: str) -> dict[str, Decimal]:
    if isinstance(text, Typed):
        return dict.fromkeys(MARKS, Decimal(text))
    text = clean(text)
    if not text.isascii():
        # Not NFKC throughout, which would read 10² as 102.
        text = "".join(
            unicodedata.normalize("NFKC", c) if "！" <= c <= "～" else c for c in text
        ).translate(_DASHES)
    bare, dollars = _DOLLARS.subn("", text, count=1)
    if dollars and bare.strip() == "-":  # zero, in the accounting format
        return dict.fromkeys(MARKS, Decimal(0))
    found = {}
    if len(bare) <= 100 and (signed := _SIGNED.fullmatch(bare.strip())):
        digits = next(group for group in signed.groups() if group).strip()
        sign = "" if signed["plus"] else "-"
        for mark, form in _FORMS.items():
            if match := form.fullmatch(digits):
                plain = digits.replace(match["by"], "") if match["by"] else digits
                found[mark] = Decimal(sign + plain.replace(",", "."))
    if found:
        return found
    if _CURRENCY_CODE.fullmatch(text) or any(unicodedata.category(c) == "Sc" for c in bare):
        raise BadCell("is not in US dollars (USD), the only currency that can be read.")
    raise BadCell("is not a number.")


def _doubt(found: Mapping[str, Decimal]) -> str:
    return (
        f"is ambiguous: it is {found[POINT]} with a decimal point and {found[COMMA]} with a "
        "decimal comma, and the rest of the file does not settle which."
    )


def _mangled(text: str) -> bool:
    """A German spreadsheet opens 1.624000 as 1.624.000, and leaves 0.5 alone."""
    return bool(re.fullmatch(r"\D*\d{1,3}(\.\d{3}){2,}\D*", text))


def convention(*, point_is_usual: bool, chosen: str = "") -> Convention[Decimal]:
    """Between commas 1.234 and $1,234 mean what they seem to. Between semicolons they may not."""

    def usual(text: str) -> str | None:
        return POINT if point_is_usual and ("." in text or "$" in text) else None

    return Convention(Spellings(readings, usual, _doubt, MARKS, _mangled), chosen)
