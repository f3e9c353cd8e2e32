"""Usage from elsewhere, and opening balances."""

from typing import cast

from django import forms
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.urls import reverse
from django.utils import timezone

from billing import entries, spend
from billing.models import OpeningBalance, UsageEntry, UsageImport
from billing.query_fields import month_or_this
from core.access import Can
from core.money import format_usd
from core.pages.base import Form, Request, confirm_page, form_page, page_of, requires


@requires(Can.READ)
def entry_list(request: Request) -> HttpResponse:
    context = {
        "page": page_of(request, UsageEntry.objects.select_related("team")),
        "balances": OpeningBalance.objects.select_related("team")[:50],
        "imports": UsageImport.objects.all()[:50],
    }
    return render(request, "spend/entries.html", context)


class UsageForm(Form, forms.ModelForm[UsageEntry]):
    class Meta:
        model = UsageEntry
        fields = ["gpu_type", "hours", "cost_per_hour", "purpose", "team", "ended_at"]


class BalanceForm(Form, forms.ModelForm[OpeningBalance]):
    class Meta:
        model = OpeningBalance
        fields = ["amount", "team", "purpose"]


def _edit(
    request: Request, form_class: type[forms.BaseForm], entry: entries.Entry, title: str, intro: str
) -> HttpResponse:
    def save(form: forms.BaseForm) -> str:
        entries.save_entry(entry, actor=request.user)
        return f"{entry} is saved."

    return form_page(
        request,
        form_class,
        save,
        title=title,
        submit="Save",
        back=reverse("entries"),
        context={"intro": intro},
        instance=entry,
    )


@requires(Can.MANAGE_MONEY)
def edit_usage(request: Request, pk: int | None = None) -> HttpResponse:
    entry = get_object_or_404(UsageEntry, pk=pk) if pk is not None else UsageEntry()
    intro = "For GPU time that is not watched here, such as another cloud's. It counts in budgets."
    return _edit(request, UsageForm, entry, "Edit usage" if pk else "Enter usage", intro)


@requires(Can.MANAGE_MONEY)
def edit_balance(request: Request, pk: int | None = None) -> HttpResponse:
    new = OpeningBalance(month=month_or_this(request.GET.get("month")))
    balance = get_object_or_404(OpeningBalance, pk=pk) if pk is not None else new
    counted = spend.in_month(balance.month, timezone.now()).total.dollars
    intro = (
        f"{balance.month:%B} already counts {format_usd(counted)}. That includes instances that "
        "were still there when watching began, back to their latest start."
    )
    return _edit(request, BalanceForm, balance, str(balance), intro)


@requires(Can.MANAGE_MONEY)
def delete_entry(request: Request, pk: int, model: type[entries.Entry]) -> HttpResponse:
    entry = cast(entries.Entry, get_object_or_404(model, pk=pk))
    return confirm_page(
        request,
        lambda: entries.delete_entry(entry, actor=request.user),
        title=f"Delete “{entry}”?",
        consequence="Its cost leaves the ledger and the budgets. Alerts already raised stay.",
        submit="Delete",
        outcome="The entry is deleted.",
        back=reverse("entries"),
    )
