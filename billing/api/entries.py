from typing import Any

from rest_framework import mixins, serializers

from billing import entries
from billing.models import OpeningBalance, UsageEntry
from core.access import Can
from core.api.base import Creatable, Editable, Money, Serializer, optional_team


class UsageEntrySerializer(Serializer):
    team = optional_team()
    cost = Money(read_only=True)

    class Meta:
        model = UsageEntry
        fields = ["id", "gpu_type", "hours", "cost_per_hour", "purpose", "team", "ended_at", "cost"]
        fields += ["imported_in"]


class OpeningBalanceSerializer(Serializer):
    team = optional_team()
    month = serializers.DateField(format="%Y-%m", input_formats=["%Y-%m"])

    class Meta:
        model = OpeningBalance
        fields = ["id", "month", "amount", "team", "purpose"]


class _Entries(Creatable, Editable, mixins.DestroyModelMixin):
    to_read, to_write = Can.READ, Can.MANAGE_MONEY

    def save(self, row: entries.Entry, **related: Any) -> None:
        entries.save_entry(row, actor=self.actor)

    def perform_destroy(self, instance: entries.Entry) -> None:
        entries.delete_entry(instance, actor=self.actor)


class Usage(_Entries):
    queryset = UsageEntry.objects.select_related("team")
    serializer_class = UsageEntrySerializer
    filterset_fields = ["gpu_type", "purpose"]


class OpeningBalances(_Entries):
    queryset = OpeningBalance.objects.select_related("team")
    serializer_class = OpeningBalanceSerializer
