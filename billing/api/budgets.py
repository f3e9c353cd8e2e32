from functools import cached_property
from typing import Any

from django.utils import timezone
from drf_spectacular.utils import (
    extend_schema,
    extend_schema_field,
    extend_schema_view,
)
from rest_framework import mixins, serializers

from billing import budgets, spend
from billing.api.parameters import MONTH
from billing.models import Budget, BudgetAlert
from billing.outlook import Outlook
from billing.query_fields import month_or_this
from core.access import Can
from core.api.base import Creatable, Editable, Money, Resource, Serializer, optional_team
from core.models import MailStatus

_FIGURES = ("amount", "spent", "committed", "forecast", "forecast_low", "forecast_high")


@extend_schema_field({"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 1000})
class _Threshold(serializers.FloatField):
    pass


class BudgetSerializer(Serializer):
    team = optional_team()
    emails = serializers.ListField(child=serializers.EmailField())
    thresholds = serializers.ListField(child=_Threshold(), required=False)
    spent = Money(read_only=True, allow_null=True)
    percent_used = serializers.FloatField(read_only=True, allow_null=True)
    burn_rate = Money(read_only=True, allow_null=True, help_text="Per hour, now.")
    forecast = Money(read_only=True, allow_null=True, help_text="Spend at the month's end.")
    forecast_low = Money(read_only=True, allow_null=True, help_text="1 month in 10 ends lower.")
    forecast_high = Money(read_only=True, allow_null=True, help_text="1 month in 10 ends higher.")
    runs_out_at = serializers.DateTimeField(
        read_only=True, allow_null=True, help_text="Null if it lasts the month, or is used up."
    )
    committed = Money(
        read_only=True,
        allow_null=True,
        help_text="What running machines and admitted work will still cost this month.",
    )

    class Meta:
        model = Budget
        fields = ["id", "name", "amount", "team", "purpose", "emails", "thresholds", "enforce"]
        fields += ["spent", "percent_used", "burn_rate", "forecast", "forecast_low"]
        fields += ["forecast_high", "runs_out_at", "committed", "forecast_alert"]

    @cached_property
    def _month_so_far(self) -> tuple[Any, Outlook, spend.Spend]:
        """Read once for a whole list."""
        month, now = month_or_this(self.context["request"].GET.get("month")), timezone.now()
        by = ("team_id", "purpose")
        return month, Outlook(now), spend.in_month(month, now, by=by).merged(*by)

    def to_representation(self, instance: Budget) -> dict[str, Any]:
        month, outlook, spent = self._month_so_far
        shown = super().to_representation(instance) | {"thresholds": instance.thresholds}
        for standing in budgets.standings(month, outlook.now, [instance], spent, outlook):
            money = {name: getattr(standing, name) for name in _FIGURES}
            money["burn_rate"] = standing.total.burn_rate
            shown |= {name: Money().to_representation(value) for name, value in money.items()}
            shown["percent_used"] = float(standing.percent_used)
            when = standing.runs_out_at
            shown["runs_out_at"] = when and serializers.DateTimeField().to_representation(when)
        return shown


@extend_schema_view(
    list=extend_schema(parameters=[MONTH]), retrieve=extend_schema(parameters=[MONTH])
)
class Budgets(Creatable, Editable, mixins.DestroyModelMixin):
    """Deleting a budget ends it from this month on. Its past months stay."""

    queryset = Budget.objects.none()
    serializer_class = BudgetSerializer
    to_read, to_write = Can.READ, Can.MANAGE_MONEY

    def get_queryset(self) -> Any:
        month = month_or_this(self.request.GET.get("month"))
        return Budget.objects.in_month(month).select_related("team").prefetch_related("amounts")

    def save(self, row: Budget, **related: Any) -> None:
        budgets.save_budget(row, actor=self.actor)

    def perform_destroy(self, instance: Budget) -> None:
        budgets.end_budget(instance, actor=self.actor)


class BudgetAlertSerializer(Serializer):
    budget_name = serializers.CharField(source="budget.name")
    month = serializers.DateField(format="%Y-%m")
    threshold = serializers.FloatField()
    mail_status = serializers.ChoiceField(MailStatus.choices, source="mail.status", allow_null=True)

    class Meta:
        model = BudgetAlert
        fields = ["id", "budget", "budget_name", "month", "threshold", "amount", "spent"]
        fields += ["raised_at", "mail", "mail_status", "kind", "forecast"]


class Alerts(Resource):
    queryset = BudgetAlert.objects.select_related("budget", "mail")
    serializer_class = BudgetAlertSerializer
    filterset_fields = ["budget", "kind"]
    to_read = Can.READ
