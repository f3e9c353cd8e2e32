"""Refusing a request that is too large from its headers alone, before any of its body is read."""

from dataclasses import dataclass
from typing import Any

from django.conf import settings
from django.core.exceptions import TooManyFieldsSent
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.deprecation import MiddlewareMixin

from billing.bills import deliveries
from billing.usage_import import sheet
from core.limits import MOST_CHARACTERS, declared_length
from core.pages.base import error_page
from training import archives

_MB = 1024**2
_AROUND_A_FILE = _MB
# A form that is read can name the field that is too large, and keep what else was typed.
_NEAR_MISS_ON_A_PAGE = 200 * _MB


@dataclass(frozen=True)
class Upload:
    most_bytes: int
    refusal: str


_BILL = Upload(deliveries.MOST_UPLOADED_BYTES, deliveries.TOO_LARGE)
_CODE = Upload(archives.MOST_BYTES, archives.TOO_LARGE)
_USAGE = Upload(sheet.MOST_BYTES, f"The file is larger than {sheet.MOST_BYTES // _MB} MB.")
UPLOADS = {
    **dict.fromkeys(["api:bills-list", "upload_bill"], _BILL),
    **dict.fromkeys(["api:import_usage", "import_usage"], _USAGE),
    **dict.fromkeys(["api:code-uploads-list", "new_run", "preview_run"], _CODE),
    **dict.fromkeys(["clone_run", "continue_run"], _CODE),
}
# Their queries carry a model's config, a run's workload, or the address of a page that does.
_LONG_QUERIES = {"recommend", "new_run", "login"}


class Middleware(MiddlewareMixin):
    """It must come before the CSRF check, which stores any upload to find the token in it."""

    def process_view(self, request: HttpRequest, view: Any, *_: Any) -> HttpResponse | None:
        assert request.resolver_match
        route, is_page = request.resolver_match.view_name, not hasattr(view, "cls")
        if problem := _body_problem(request, route, is_page):
            status = 413
        elif problem := _query_problem(request, route):
            status = 400
        else:
            return None
        if is_page:
            return error_page(request, status, "That is too large", problem)
        return JsonResponse({"detail": problem}, status=status)


def _body_problem(request: HttpRequest, route: str, is_page: bool) -> str | None:
    length = declared_length(str(request.META.get("CONTENT_LENGTH", ""))) or 0
    if upload := UPLOADS.get(route):
        allowed = upload.most_bytes + (_NEAR_MISS_ON_A_PAGE if is_page else _AROUND_A_FILE)
        return upload.refusal if length > allowed else None
    most = settings.DATA_UPLOAD_MAX_MEMORY_SIZE
    return f"The request is larger than {most // _MB} MB." if length > most else None


def _query_problem(request: HttpRequest, route: str) -> str | None:
    try:
        query = request.GET
    except TooManyFieldsSent:
        return f"An address can have at most {settings.DATA_UPLOAD_MAX_NUMBER_FIELDS:,} parameters."
    if route not in _LONG_QUERIES:
        for name, values in query.lists():
            if max(map(len, values)) > MOST_CHARACTERS:
                return f"The parameter {name[:100]} is longer than {MOST_CHARACTERS:,} characters."
    return None
