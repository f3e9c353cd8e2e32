"""Give the ledger that is already stored its accounts and regions, and sum it again by owner."""

from datetime import timedelta
from typing import Any

from django.db import migrations
from django.db.models import OuterRef, Subquery, Sum, Value
from django.db.models.functions import Coalesce
from django.utils import timezone

DIMENSIONS = ("team_id", "purpose", "owner", "account", "region", "instance_type", "market", "kind")
AMOUNTS = ("busy_micros", "idle_micros", "unmeasured_micros", "unpriced_seconds")


def fill(apps: Any, schema_editor: Any) -> None:
    rows = apps.get_model("billing", "LedgerRow").objects
    summary = apps.get_model("billing", "DailySpend")
    request = apps.get_model("billing", "MeteringRequest")
    instance = apps.get_model("fleet", "Instance").objects.filter(pk=OuterRef("instance"))
    rows.exclude(instance=None).update(
        account=Coalesce(Subquery(instance.values("account__aws_account_id")), Value("")),
        region=Subquery(instance.values("region")),
    )
    summary.objects.all().delete()
    for day in list(rows.values_list("day", flat=True).distinct()):
        closed = rows.filter(day=day, accrues_from=None).values_list(*DIMENSIONS)
        summary.objects.bulk_create(
            summary(day=day, **dict(zip((*DIMENSIONS, *AMOUNTS), sums, strict=True)))
            for sums in closed.annotate(*(Sum(amount) for amount in AMOUNTS))
        )
    # Only the meter can tell when a disk's machine was stopped. It changes no total.
    this_month = timezone.now().replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    since = (this_month - timedelta(days=1)).replace(day=1)
    recent = rows.filter(day__gte=since.date()).exclude(instance=None)
    request.objects.bulk_create(
        request(instance_id=pk, since=since)
        for pk in recent.values_list("instance", flat=True).distinct()
    )


class Migration(migrations.Migration):
    dependencies = [("billing", "0003_finance")]
    operations = [migrations.RunPython(fill, migrations.RunPython.noop)]
