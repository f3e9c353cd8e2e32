from django.urls import path

from billing.models import OpeningBalance, UsageEntry
from billing.pages import assigning, bills, budgets, entries, spend

urlpatterns = [
    path("spend/", spend.spend_page, name="spend"),
    path("spend/ledger/", spend.ledger, name="ledger"),
    path("spend/entries/", entries.entry_list, name="entries"),
    path("spend/entries/new/", entries.edit_usage, name="new_usage"),
    path("spend/entries/<int:pk>/", entries.edit_usage, name="edit_usage"),
    path(
        "spend/entries/<int:pk>/delete/",
        entries.delete_entry,
        {"model": UsageEntry},
        name="delete_usage",
    ),
    path("spend/entries/opening/new/", entries.edit_balance, name="new_balance"),
    path("spend/entries/opening/<int:pk>/", entries.edit_balance, name="edit_balance"),
    path(
        "spend/entries/opening/<int:pk>/delete/",
        entries.delete_entry,
        {"model": OpeningBalance},
        name="delete_balance",
    ),
    path("spend/unassigned/", assigning.unassigned, name="unassigned"),
    path("spend/unassigned/<int:pk>/delete/", assigning.delete_rule, name="delete_bill_assignment"),
    path("spend/bills/", bills.bill_list, name="bills"),
    path("spend/bills/upload/", bills.upload, name="upload_bill"),
    path("spend/bills/<int:pk>/", bills.bill, name="bill"),
    path("spend/bills/<int:pk>/withdraw/", bills.withdraw, name="withdraw_bill"),
    path("spend/bills/months/<int:pk>/", bills.reconciliation, name="reconciliation"),
    path("spend/bills/exports/new/", bills.edit_export, name="new_bill_export"),
    path("spend/bills/exports/<int:pk>/", bills.edit_export, name="edit_bill_export"),
    path("spend/bills/exports/<int:pk>/check/", bills.check_export, name="check_bill_export"),
    path("spend/bills/exports/<int:pk>/delete/", bills.delete_export, name="delete_bill_export"),
    path("budgets/", budgets.budget_list, name="budgets"),
    path("budgets/new/", budgets.edit_budget, name="new_budget"),
    path("budgets/<int:pk>/", budgets.budget, name="budget"),
    path("budgets/<int:pk>/edit/", budgets.edit_budget, name="edit_budget"),
    path("budgets/<int:pk>/end/", budgets.end_budget, name="end_budget"),
    path("alerts/", budgets.alerts, name="alerts"),
]
