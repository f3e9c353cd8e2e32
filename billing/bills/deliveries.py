"""Accepting and withdrawing bills, for the pages, the API, the admin site and the command."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import IO

from django.core.exceptions import ValidationError
from django.core.files.uploadedfile import UploadedFile
from django.db import transaction
from django.db.models import Q
from django.utils import timezone

from billing import ledger
from billing.bills import posting
from billing.bills.reading.limits import MOST_PARTS
from billing.bills.reading.shapes import Part
from billing.models import Bill, BillChunk, Posting
from billing.models.bills import TOTALS_ONLY
from core import audit, live, locks
from core.wakeups import wake

MOST_UPLOADED_BYTES = 4 * 1024**3
TOO_LARGE = (
    "An upload can be at most 4 GB. Compress the files, or use `gpuledger import_bill` or an S3 "
    "export, which take more."
)
_CHUNK_BYTES = 4 * 1024**2
# An upload that is still being stored after this long was cut off.
_STORED_WITHIN = timedelta(hours=1)
_SENT_TWICE_WITHIN = timedelta(minutes=2)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in text)


def file_name(name: str) -> str:
    return printable(name)[-255:]


def digest_of(files: Iterable[IO[bytes]]) -> str:
    """Of what they hold, whatever their names and order."""
    digests = set()
    for file in files:
        digest = hashlib.sha256()
        while data := file.read(_CHUNK_BYTES):
            digest.update(data)
        digests.add(digest.digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()


def in_force(digest: str) -> Bill | None:
    """The same delivery, if importing it again would change nothing."""
    imported = Bill.objects.filter(digest=digest, status=Bill.Status.IMPORTED)
    return imported.filter(Q(format__in=TOTALS_ONLY) | ~Q(periods__live=False)).first()


def check_count(parts: Sequence[object]) -> None:
    if len(parts) > MOST_PARTS:
        raise ValidationError(f"A delivery can have at most {MOST_PARTS:,} parts.")


def upload(files: Sequence[UploadedFile], *, actor: audit.Actor) -> tuple[Bill, bool]:
    """Queue one delivery. Returns it and whether it is new: the same files give the same bill."""
    check_count(files)
    if sum(file.size or 0 for file in files) > MOST_UPLOADED_BYTES:
        raise ValidationError(TOO_LARGE)
    digest = digest_of(file.open("rb") for file in files)
    with transaction.atomic():
        locks.hold_until_commit("bills")
        arriving = Q(
            status=Bill.Status.RECEIVING, submitted_at__gt=timezone.now() - _SENT_TWICE_WITHIN
        )
        coming = Bill.objects.filter(
            arriving | Q(status__in=["queued", "importing"]), digest=digest
        )
        if same := coming.first() or in_force(digest):
            return same, False
        bill = Bill.objects.create(
            source=Bill.Source.UPLOAD,
            status=Bill.Status.RECEIVING,
            files=[file_name(file.name or "") for file in files],
            digest=digest,
            submitted_by=actor.username if actor else "",
            due_at=timezone.now() + _STORED_WITHIN,
        )
    # A transaction for each chunk, because SQLite has one writer.
    for number, file in enumerate(files):
        file.seek(0)
        while data := file.read(_CHUNK_BYTES):
            BillChunk.objects.create(bill=bill, part=number, data=data)
    with transaction.atomic():
        bill.status, bill.due_at = Bill.Status.QUEUED, timezone.now()
        bill.save(update_fields=["status", "due_at"])
        audit.record(actor, "uploaded", bill)
        wake("billing.import_bill", bill.pk)
        live.publish("spend")
    return bill, True


def write_out(bill: Bill, folder: Path, keep_alive: Callable[[], None]) -> Iterator[Part]:
    """An upload's files, from the database."""
    chunks = bill.chunks.values_list("pk", flat=True)
    for number, name in enumerate(bill.files):
        with (path := folder / f"part-{number}").open("wb") as file:
            for pk in list(chunks.filter(part=number)):
                file.write(BillChunk.objects.get(pk=pk).data)
                keep_alive()
        yield Part(name, path)


@transaction.atomic
def withdraw(bill: Bill, *, actor: audit.Actor) -> None:
    """Estimates apply again where it stood. The delivery before it does not come back."""
    ledger.lock()
    bill.refresh_from_db()
    if bill.status != Bill.Status.IMPORTED:
        raise ValidationError(f"{bill} is {bill.status}, so there is nothing to withdraw.")
    periods = list(bill.periods.filter(live=True).values_list("pk", flat=True))
    ledger.post_again(Posting.objects.filter(day__in=posting.days_of(periods)))
    bill.periods.update(live=False)
    bill.status = Bill.Status.WITHDRAWN
    bill.save(update_fields=["status"])
    audit.record(actor, "withdrew", bill)
    live.publish("spend")
