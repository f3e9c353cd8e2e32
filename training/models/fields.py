from typing import Any

from django.core.exceptions import ValidationError
from django.core.validators import MaxValueValidator, MinValueValidator
from django.db import models


def count(name: str, default: int | None, least: int, most: int, help_text: str = "") -> Any:
    """With no default, it may be left empty."""
    limits = [MinValueValidator(least), MaxValueValidator(most)]
    given: dict[str, Any] = (
        {"null": True, "blank": True} if default is None else {"default": default}
    )
    return models.PositiveIntegerField(name, validators=limits, help_text=help_text, **given)


def zero_to_one(value: float) -> None:
    """Django's own limits let NaN through."""
    if not 0 <= value <= 1:
        raise ValidationError("Give a number from 0 to 1.")


def share(name: str, default: float) -> Any:
    return models.FloatField(name, default=default, validators=[zero_to_one])
