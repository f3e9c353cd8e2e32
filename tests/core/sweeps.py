"""Trying every value in every field, in as few requests as can tell the fields apart."""

from contextlib import suppress
from functools import partial

from django.core.exceptions import FieldDoesNotExist, ValidationError
from django.utils.datastructures import MultiValueDict
from rest_framework import exceptions

from tests.core.helpers import undone

ACCEPTED = None


def try_each(values, fields, ask):
    """`ask({field: value})` sends a request. It returns ACCEPTED, or the own check of each field
    that the refusal names.

    A value goes into all the fields at once. Those whose own checks refuse it leave, and the rest
    go again, until a request is accepted: then the value has been stored or used in each of them.
    Where a refusal may be one field's fault and hide another's crash, the fields go one by one.
    """
    for value in values:
        together, alone = list(fields), []
        while len(together) > 1:
            with undone():
                checks = ask(dict.fromkeys(together, value))
            if checks is ACCEPTED:
                together = []
            elif named := [name for name in together if name in checks]:
                alone += [name for name in named if not _refuses(checks[name], value)]
                together = [name for name in together if name not in checks]
            else:
                break
        for name in (*alone, *together):
            with undone():
                ask({name: value})


def serializer_checks(answer):
    if answer.status_code < 300:
        return ACCEPTED
    fields = getattr(getattr(answer.data, "serializer", None), "fields", {})
    return {n: fields[n].run_validation if n in fields else _takes_anything for n in answer.data}


def form_checks(answer):
    form = answer.context and answer.context.get("form")
    if answer.status_code == 302 or (form and form.is_valid()):
        return ACCEPTED
    return checks_of(form) if form else {}


def checks_of(form):
    return {name: partial(_clean, form[name]) for name in form.fields if name in form.errors}


def _takes_anything(value):
    """For a field that a service refused, perhaps because of another."""


def _clean(bound, text):
    typed = MultiValueDict({bound.html_name: [text]})
    value = bound.field.clean(bound.field.widget.value_from_datadict(typed, {}, bound.html_name))
    if hasattr(bound.form, "instance"):
        with suppress(FieldDoesNotExist):
            bound.form.instance._meta.get_field(bound.name).run_validators(value)


def _refuses(check, value):
    try:
        check(value)
    except (ValidationError, exceptions.ValidationError):
        return True
    return False
