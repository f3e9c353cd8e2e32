"""Query parameters, as the API's schema describes them."""

from django import forms
from drf_spectacular.utils import OpenApiParameter

MONTH = OpenApiParameter("month", str, description="YYYY-MM. Default: this month, in UTC.")


def parameters_of(form: type[forms.Form]) -> list[OpenApiParameter]:
    return [
        OpenApiParameter(name, str, description=str(field.help_text))
        for name, field in form.base_fields.items()
    ]
