from typing import Any

from django.contrib import admin

from billing import budgets
from billing.models import (
    Budget,
    BudgetAlert,
    BudgetAmount,
)
from core.admin.base import EditableAdmin, ReadOnlyAdmin, service_action


@admin.register(Budget)
class BudgetAdmin(EditableAdmin):
    fields = ["name", "amount", "team", "purpose", "emails", "thresholds"]
    list_display = ["name", "amount", "team", "purpose", "thresholds", "ended_month"]
    search_fields = ["name"]
    actions = [service_action("End from this month on", budgets.end_budget)]

    def save(self, row: Budget, *, form: Any, request: Any) -> None:
        budgets.save_budget(row, actor=request.user)


@admin.register(BudgetAmount)
class BudgetAmountAdmin(ReadOnlyAdmin):
    list_display = ["budget", "month", "amount"]
    list_filter = ["budget"]


@admin.register(BudgetAlert)
class BudgetAlertAdmin(ReadOnlyAdmin):
    list_display = ["budget", "month", "threshold", "spent", "amount", "raised_at", "mail"]
    list_filter = ["budget", "month"]
