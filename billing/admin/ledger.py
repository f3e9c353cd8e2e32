from django.contrib import admin

from billing.models import (
    DailySpend,
    LedgerRow,
    MeteringRequest,
)
from core.admin.base import ReadOnlyAdmin
from core.money import format_usd, to_dollars


@admin.register(DailySpend)
class DailySpendAdmin(ReadOnlyAdmin):
    list_display = ["day", "team", "purpose", "instance_type", "kind", "settled"]
    list_filter = ["kind", "market", "team"]
    date_hierarchy = "day"
    ordering = ["-day"]

    def settled(self, row: DailySpend | LedgerRow) -> str:
        micros = row.busy_micros + row.idle_micros + row.unmeasured_micros
        return format_usd(to_dollars(micros), most_places=6)


@admin.register(LedgerRow)
class LedgerRowAdmin(DailySpendAdmin):
    list_display = ["day", "instance", "team", "purpose", "run", "kind", "price_source", "settled"]
    search_fields = ["instance__name", "instance__provider_id", "run", "owner"]


@admin.register(MeteringRequest)
class MeteringRequestAdmin(ReadOnlyAdmin):
    list_display = ["instance", "since"]
