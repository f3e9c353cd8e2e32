"""Trying every value in every field, without repeating requests that can only end alike."""

from functools import partial

from django.core.exceptions import ValidationError
from django.utils.datastructures import MultiValueDict
from rest_framework import exceptions

from tests.core.helpers import undone


def try_each(values, fields, ask):
    """`ask({field: value})` sends a request, and returns the own check of each field it refused.

    What a field's own check refuses goes no further than the answer. So only a field's first such
    value is sent alone, and the later ones share a request with those of the other fields.
    """
    known = {}
    for value in values:
        together = {name: value for name in known if _refuses(known[name], value)}
        with undone():
            settled = together.keys() & ask(together).keys() if together else set()
        for name in fields:
            if name not in settled:
                with undone():
                    check = ask({name: value}).get(name)
                if check and _refuses(check, value):
                    known[name] = check


def serializer_checks(answer):
    serializer = getattr(answer.data, "serializer", None)
    if answer.status_code != 400 or serializer is None:
        return {}
    return {n: field.run_validation for n, field in serializer.fields.items() if n in answer.data}


def form_checks(answer):
    form = answer.context and answer.context.get("form")
    if not form:
        return {}
    return {name: partial(_clean, form[name]) for name in form.fields if name in form.errors}


def _clean(bound, text):
    typed = MultiValueDict({bound.html_name: [text]})
    bound.field.clean(bound.field.widget.value_from_datadict(typed, {}, bound.html_name))


def _refuses(check, value):
    try:
        check(value)
    except (ValidationError, exceptions.ValidationError):
        return True
    except UnicodeError:
        pass  # the parser keeps such text from every field, which a request of its own shows
    return False
