"""Bills, where they come from, and how they compare with our estimates."""

from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from billing import accounts
from billing.bills import deliveries, exports, reconciling
from billing.models import Bill, BillExport, BillPeriod, Variance
from billing.pages import waterfall
from billing.reports.cents import CENT
from core.access import Can
from core.pages.base import Form, Request, confirm_page, done, form_page, page_of, requires
from fleet.models import CloudAccount

_CAUSES = {key: reconciling.STEPS[key][0] for key in Variance.CAUSES}


@requires(Can.MANAGE_MONEY)
def bill_list(request: Request) -> HttpResponse:
    in_force = BillPeriod.objects.filter(live=True).select_related("bill")
    context = {
        "periods": in_force.prefetch_related("accounts")[:60],
        "page": page_of(request, Bill.objects.prefetch_related("periods"), 15),
        "exports": BillExport.objects.select_related("account"),
    }
    return render(request, "bills/bills.html", context)


class _ManyFiles(forms.FileInput):
    allow_multiple_selected = True


class _FilesField(forms.FileField):
    widget = _ManyFiles

    def clean(self, data: Any, initial: Any = None) -> Any:
        clean_one = super().clean
        try:
            return [clean_one(file) for file in data or [None]]
        except ValidationError as error:
            empty = [file.name for file in data or () if not file.size]
            raise ValidationError(f"{empty[0]} is empty.") if empty else error from None


class UploadForm(Form, forms.Form):
    file = _FilesField(
        label="Files",
        help_text="Choose all the parts of one delivery together. At most 100 files and 4 GB.",
        error_messages={"required": "Choose a file."},
    )


@requires(Can.MANAGE_MONEY)
def upload(request: Request) -> HttpResponse:
    def save(form: UploadForm) -> HttpResponse:
        bill, is_new = deliveries.upload(form.cleaned_data["file"], actor=request.user)
        if is_new:
            return redirect(bill)
        return done(
            request, "These files are here already, so nothing changes.", bill.get_absolute_url()
        )

    intro = (
        "A Cost and Usage Report (legacy or 2.0) or a FOCUS export, as CSV, gzip, ZIP or Parquet. "
        "It replaces the bill that is in force for the same payer and month."
    )
    return form_page(
        request,
        UploadForm,
        save,
        title="Upload a bill",
        submit="Import",
        back=reverse("bills"),
        context={"intro": intro},
        files=request.FILES if request.method == "POST" else None,
    )


@requires(Can.MANAGE_MONEY)
def bill(request: Request, pk: int) -> HttpResponse:
    shown = get_object_or_404(Bill.objects.prefetch_related("periods__accounts"), pk=pk)
    context = {"bill": shown, "charges": shown.charges, "warnings": reconciling.warnings_of(shown)}
    return render(request, "bills/bill.html", context)


@requires(Can.MANAGE_MONEY)
def withdraw(request: Request, pk: int) -> HttpResponse:
    withdrawn = get_object_or_404(Bill, pk=pk)
    return confirm_page(
        request,
        lambda: deliveries.withdraw(withdrawn, actor=request.user),
        title=f"Withdraw {withdrawn}?",
        consequence="Our estimates apply again where it stood. A delivery that it replaced does "
        "not come back, but you can import that again.",
        submit="Withdraw",
        outcome="The bill is withdrawn.",
        back=withdrawn.get_absolute_url(),
    )


@requires(Can.MANAGE_MONEY)
def reconciliation(request: Request, pk: int) -> HttpResponse:
    period = get_object_or_404(BillPeriod.objects.select_related("bill"), pk=pk)
    if not period.live:
        same = BillPeriod.objects.filter(live=True, payer=period.payer, month=period.month)
        return redirect(same.first() or period.bill)
    cause, names = request.GET.get("cause", ""), accounts.names()
    bars = list(waterfall.bars(reconciling.bridge(period)))
    page = page_of(request, reconciling.by_machine(period, cause), 25)
    totals = {bar.step.key: bar.cents for bar in bars}
    context = {
        "period": period,
        "charges": period.charges,
        "bars": bars,
        "totals": totals | {"difference": totals["in_budgets"] - totals["estimate"]},
        "warnings": [*period.bill.warnings, *reconciling.doubts(period)],
        "cause": _CAUSES.get(cause),
        "causes": _CAUSES,
        "page": page,
        "machines": [
            row | {"account": names.get(row["account"], row["account"]), "why": _why(row)}
            for row in page
        ],
        "accounts": [(a, names.get(a.account, "")) for a in period.accounts.all()[:200]],
    }
    return render(request, "bills/reconciliation.html", context)


def _why(machine: dict[str, Any]) -> list[tuple[str, int]]:
    """The causes of its difference that round to a cent or more."""
    amounts = ((name, machine[f"sum_{key}"]) for key, name in _CAUSES.items())
    return [(name, micros) for name, micros in amounts if abs(micros) >= CENT // 2]


class ExportForm(Form, forms.ModelForm[BillExport]):
    account = forms.ModelChoiceField(
        CloudAccount.objects.connected(),
        label="AWS account",
        help_text="It needs s3:ListBucket and s3:GetObject on the export.",
    )

    class Meta:
        model = BillExport
        fields = ["location", "region", "account"]


@requires(Can.MANAGE_MONEY)
def edit_export(request: Request, pk: int | None = None) -> HttpResponse:
    export = get_object_or_404(BillExport, pk=pk) if pk is not None else BillExport()

    def save(form: ExportForm) -> str:
        exports.save_export(export, actor=request.user)
        return "The export is saved, and is being looked at now."

    return form_page(
        request,
        ExportForm,
        save,
        title="Edit the export" if pk else "Import from S3",
        submit="Save export",
        back=reverse("bills"),
        context={"intro": "Every hour, each month's newest delivery is imported by its manifest."},
        instance=export,
    )


@requires(Can.MANAGE_MONEY)
@require_POST
def check_export(request: Request, pk: int) -> HttpResponse:
    exports.check_now(get_object_or_404(BillExport, pk=pk))
    return done(request, "The export is being looked at now.", reverse("bills"))


@requires(Can.MANAGE_MONEY)
def delete_export(request: Request, pk: int) -> HttpResponse:
    export = get_object_or_404(BillExport, pk=pk)
    return confirm_page(
        request,
        lambda: exports.delete_export(export, actor=request.user),
        title=f"Stop importing from {export}?",
        consequence="The bills that it has brought stay in force. Nothing in S3 is touched.",
        submit="Remove export",
        outcome="The export is removed.",
        back=reverse("bills"),
    )
