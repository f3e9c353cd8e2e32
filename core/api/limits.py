"""Every field of a request has a bound. It is checked first, before any item is looked up."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django.core.exceptions import FieldDoesNotExist
from rest_framework import serializers

from core.limits import MOST_CHARACTERS, MOST_ITEMS
from core.models.fields import ListField

AnyField = serializers.Field[Any, Any, Any, Any]
_TEXT = (serializers.CharField, serializers.SlugRelatedField)
_COLLECTIONS = (serializers.ListField, serializers.DictField, serializers.ManyRelatedField)


def longest(field: AnyField) -> int | None:
    """The most characters or items that it takes. None for a field that has no length."""
    if own := getattr(field, "max_length", None):
        return int(own)
    if isinstance(field, _COLLECTIONS):
        return ListField.MOST_ITEMS if _is_stored_as_a_list(field) else MOST_ITEMS
    return MOST_CHARACTERS if isinstance(field, _TEXT) else None


def excess(field: AnyField, value: Any) -> str | None:
    """Why the value is too long, if it is."""
    if field.read_only or not (most := longest(field)):
        return None
    if isinstance(field, _TEXT):
        too_long = isinstance(value, str) and len(value.strip()) > most
        return f"Ensure this field has no more than {most} characters." if too_long else None
    if not isinstance(field, _COLLECTIONS) or not isinstance(value, list | Mapping):
        return None
    if len(value) > most:
        return f"Give at most {most:,} items."
    child = field.child_relation if isinstance(field, serializers.ManyRelatedField) else field.child
    items = value.values() if isinstance(value, Mapping) else value
    return next(filter(None, (excess(child, item) for item in items)), None)


def _is_stored_as_a_list(field: AnyField) -> bool:
    if isinstance(field.parent, serializers.ModelSerializer):
        with suppress(FieldDoesNotExist):
            model: Any = field.parent.Meta.model
            return isinstance(model._meta.get_field(field.field_name), ListField)
    return False
