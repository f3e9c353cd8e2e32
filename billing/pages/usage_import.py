"""Usage from a file: choose it, see how it was understood, and confirm."""

from dataclasses import asdict
from datetime import timedelta

import msgspec
from django import forms
from django.core import signing
from django.core.exceptions import ValidationError
from django.http import HttpResponse
from django.shortcuts import get_object_or_404, render
from django.template.defaultfilters import pluralize
from django.urls import reverse
from django.utils import timezone

from billing.models import UsageImport
from billing.tables import dates, numbers
from billing.usage_import import imports, previews
from billing.usage_import.sheet import COLUMNS, MOST_BYTES, MOST_ROWS, Sheet, read_sheet
from core.access import Can
from core.money import format_usd
from core.pages.base import Form, Request, confirm_page, done, form_page, requires

_SALT = "billing.usage_import"
_SHOWN_ROWS = 200
_UNCHOSEN = ("", "As the file shows")


class FileForm(Form, forms.Form):
    file = forms.FileField(
        widget=forms.FileInput({"accept": ".csv,.tsv,.txt,.xlsx"}),
        help_text=f"CSV or xlsx. At most {MOST_ROWS:,} rows and {MOST_BYTES // 2**20} MB.",
        error_messages={"required": "Choose a file."},
    )


class ChoicesForm(Form, forms.Form):
    """The page carries the rows, so that nothing is stored until they are confirmed."""

    sheet = forms.CharField(widget=forms.HiddenInput)
    date_order = forms.ChoiceField(
        required=False,
        choices=[
            _UNCHOSEN,
            (dates.DAY_FIRST, "Day first: 01/02 is 1 February"),
            (dates.MONTH_FIRST, "Month first: 01/02 is 2 January"),
        ],
    )
    decimal_mark = forms.ChoiceField(
        required=False,
        choices=[_UNCHOSEN, (numbers.POINT, "Point: 1,234.50"), (numbers.COMMA, "Comma: 1.234,50")],
    )

    def clean_sheet(self) -> Sheet:
        try:
            carried = signing.loads(self.cleaned_data["sheet"], salt=_SALT, max_age=timedelta(1))
        except signing.BadSignature:
            raise ValidationError("The preview is out of date.") from None
        return msgspec.convert(carried, Sheet)


@requires(Can.MANAGE_MONEY)
def import_usage(request: Request) -> HttpResponse:
    if "sheet" in request.POST:
        return _preview(request, ChoicesForm(request.POST), confirmed="confirm" in request.POST)

    def read(form: FileForm) -> HttpResponse:
        sheet = read_sheet(form.cleaned_data["file"], form.cleaned_data["file"].name)
        carried = signing.dumps(asdict(sheet), salt=_SALT, compress=True)
        return _preview(request, ChoicesForm({"sheet": carried}), confirmed=False)

    return form_page(
        request,
        FileForm,
        read,
        title="Import usage",
        submit="Preview",
        back=reverse("entries"),
        template="spend/import.html",
        files=request.FILES if request.method == "POST" else None,
    )


def _preview(request: Request, form: ChoicesForm, *, confirmed: bool) -> HttpResponse:
    if not form.is_valid():
        raise ValidationError("The preview is out of date. Choose the file again.")
    preview = previews.preview(**form.cleaned_data)
    if (
        confirmed
        and not preview.problems
        and (imported := imports.save(preview, actor=request.user))
    ):
        outcome = f"Imported {_entries(imported.rows)}, costing {format_usd(imported.cost)}."
        return done(request, outcome, reverse("entries"))
    context = {
        "form": form,
        "preview": preview,
        "choices": [
            field
            for field in form.visible_fields()
            if field.name in preview.undecided or field.data
        ],
        "rows": sorted(preview.rows, key=lambda row: row.already_imported)[:_SHOWN_ROWS],
        "new": _entries(len(preview.new)) if preview.new else "",
    }
    return render(request, "spend/import_preview.html", context)


def _entries(count: int) -> str:
    return f"{count:,} entr{pluralize(count, 'y,ies')}"


@requires(Can.MANAGE_MONEY)
def template(request: Request) -> HttpResponse:
    header = ",".join(spellings[0].strip() for spellings in COLUMNS.values())
    yesterday = timezone.now() - timedelta(days=1)
    content = f"{header}\r\nH100,12.5,3.20,training,,{yesterday:%Y-%m-%d} 18:00\r\n"
    headers = {"Content-Disposition": 'attachment; filename="usage.csv"'}
    return HttpResponse(content, content_type="text/csv; charset=utf-8", headers=headers)


@requires(Can.MANAGE_MONEY)
def undo(request: Request, pk: int) -> HttpResponse:
    imported = get_object_or_404(UsageImport, pk=pk)
    return confirm_page(
        request,
        lambda: imports.undo(imported, actor=request.user),
        title=f"Undo the import of “{imported}”?",
        consequence=f"This deletes {_entries(imported.entries.count())}, edited or not. "
        "Their cost leaves the ledger and the budgets. Alerts already raised stay.",
        submit="Undo import",
        outcome="The import is undone.",
        back=reverse("entries"),
    )
