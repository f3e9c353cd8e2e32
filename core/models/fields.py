import re
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.core.validators import ProhibitNullCharactersValidator, RegexValidator
from django.db import models

from core.limits import MOST_CHARACTERS

one_line = RegexValidator(r"[\x00-\x1f\x7f]", "Use one line of plain text.", inverse_match=True)


class ManyRowsInput(forms.ModelMultipleChoiceField[Any]):
    """Django's own field crashes on an id that is too large for SQLite."""

    def clean(self, value: Any) -> Any:
        try:
            return super().clean(value)
        except OverflowError:
            raise ValidationError("Choose from the list.") from None


class _ListInput(forms.CharField):
    def __init__(self, *, separators: str, **kwargs: Any) -> None:
        self.separators = separators
        super().__init__(**kwargs)

    def prepare_value(self, value: Any) -> Any:
        return ", ".join(map(str, value)) if isinstance(value, list) else value

    def to_python(self, value: Any) -> Any:
        parts = re.split(self.separators, super().to_python(value) or "")
        return [part.strip() for part in parts if part.strip()]


class ListField(models.JSONField):
    """A short list, which people type with commas between the items."""

    MOST_ITEMS = 50

    def __init__(self, *args: Any, spaces_separate: bool = True, **kwargs: Any) -> None:
        self.spaces_separate = spaces_separate
        super().__init__(*args, **kwargs)

    def validate(self, value: Any, model_instance: Any) -> None:
        super().validate(value, model_instance)
        if not isinstance(value, list) or len(value) > self.MOST_ITEMS:
            raise ValidationError(f"Give a list of at most {self.MOST_ITEMS} items.")
        for item in value:
            if len(str(item)) > MOST_CHARACTERS:
                raise ValidationError(f"An item can have at most {MOST_CHARACTERS:,} characters.")
            ProhibitNullCharactersValidator()(item)

    def formfield(self, *args: Any, **kwargs: Any) -> Any:
        own: dict[str, Any] = {
            "form_class": _ListInput,
            "separators": r"[,;\s]" if self.spaces_separate else ",",
            "show_hidden_initial": False,
        }
        return models.Field.formfield(self, **own | kwargs)
