"""Saving a sheet's entries, all or none, and undoing that."""

from django.core.exceptions import ValidationError
from django.db import transaction

from billing import entries, ledger
from billing.models import LedgerRow, UsageEntry, UsageImport
from billing.usage_import.previews import Preview
from core import audit
from core.models import Purpose
from core.models.organisation import name_key
from core.wakeups import wake

HAS_PROBLEMS = "The file has problems, so nothing was imported."


def save(preview: Preview, *, actor: audit.Actor) -> UsageImport | None:
    """None if there is nothing new. The rows are read beforehand, to keep the lock short."""
    if preview.problems:
        raise ValidationError(HAS_PROBLEMS)
    if not (new := preview.new):
        return None
    rows = [row for entry in new for row in entries.usage_rows(entry)]
    with transaction.atomic():
        ledger.lock()
        if UsageEntry.objects.filter(import_key__in=[entry.import_key for entry in new]).exists():
            raise ValidationError(
                "Some of these rows were imported a moment ago. Preview it again."
            )
        imported = UsageImport.objects.create(
            name=preview.sheet.name,
            imported_by=actor.username if actor else "",
            rows=len(new),
            cost=preview.cost,
        )
        Purpose.objects.bulk_create(
            [Purpose(name=name, key=name_key(name)) for name in preview.new_purposes],
            ignore_conflicts=True,
        )
        for entry in new:
            entry.imported_in = imported
        UsageEntry.objects.bulk_create(new)
        ledger.replace(LedgerRow.objects.none(), rows)
        changes = {"entries": (None, len(new)), "cost": (None, preview.cost)}
        audit.record(actor, "imported", imported, changes)
        wake("billing.meter")
    return imported


@transaction.atomic
def undo(imported: UsageImport, *, actor: audit.Actor) -> None:
    """Its entries go too, also those that have been edited since."""
    ledger.replace(LedgerRow.objects.filter(usage_entry__imported_in=imported), [])
    audit.delete(imported, actor=actor)
