"""Every change to money, machines or people goes through here."""

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from django.core.exceptions import ValidationError
from django.db import models, transaction

from core.models import AuditEntry, User
from core.periods import EPOCH

Actor = User | None
"""None is the system itself, or someone at the server's command line."""

Changes = Mapping[str, tuple[Any, Any]]

# Near the ends of the calendar, a time cannot be stored in UTC or have a day added to it.
_END_OF_TIME = datetime(3000, 1, 1, tzinfo=UTC)


def record(actor: Actor, action: str, target: models.Model, changes: Changes | None = None) -> None:
    _entry(actor, action, target, changes or {}).save()


def record_each(actor: Actor, action: str, changed: Iterable[tuple[models.Model, Changes]]) -> None:
    AuditEntry.objects.bulk_create(_entry(actor, action, *one) for one in changed)


def _entry(actor: Actor, action: str, target: models.Model, changes: Changes) -> AuditEntry:
    return AuditEntry(
        actor=actor.username if actor else "system",
        action=action,
        target_type=str(target._meta.verbose_name),
        target_id=str(target.pk),
        target=str(target)[:300],
        changes=_differences(changes),
    )


@transaction.atomic
def save(row: models.Model, *, actor: Actor, also: Changes | None = None) -> None:
    """Validate and save what people can edit on a row, and record what changed."""
    before = type(row)._default_manager.filter(pk=row.pk).first() if row.pk else None
    fields = _editable_fields(row)
    names = [field.name for field in fields]
    row.full_clean(exclude=[field.name for field in row._meta.fields if field not in fields])
    for name in names:
        if isinstance(time := getattr(row, name), datetime) and not EPOCH <= time < _END_OF_TIME:
            raise ValidationError({name: "Choose a time in the years 1970 to 2999."})
    # Workers write the other columns, and our copy of those may be old.
    row.save(update_fields=[*names, *getattr(row, "DERIVED_FIELDS", [])] if before else None)
    changes = {name: (getattr(before, name, None), getattr(row, name)) for name in names}
    changes |= also or {}
    if not before or _differences(changes):
        record(actor, "changed" if before else "created", row, changes)


@transaction.atomic
def delete(row: models.Model, *, actor: Actor) -> None:
    was = {field.name: (getattr(row, field.name), None) for field in _editable_fields(row)}
    record(actor, "deleted", row, was)
    row.delete()


def _editable_fields(row: models.Model) -> list[models.Field[Any, Any]]:
    return [
        field
        for field in row._meta.fields
        if field.editable and not field.primary_key and field.name not in ("password", "last_login")
    ]


def _differences(changes: Changes) -> dict[str, list[str]]:
    pairs = {name: [_text(old), _text(new)] for name, (old, new) in changes.items()}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}


def _text(value: Any) -> str:
    match value:
        case None:
            return ""
        case list():
            return ", ".join(map(_text, value))
        case Decimal():
            return f"{value.normalize():f}"
        case datetime():
            return value.isoformat(timespec="seconds")
    return str(value)
