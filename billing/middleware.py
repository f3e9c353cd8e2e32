from django.http import HttpRequest, HttpResponse, JsonResponse

from billing.bills.deliveries import MOST_UPLOADED_BYTES, TOO_LARGE
from core.middleware import Handler

_FORM_BYTES = 1024**2


def refuse_oversize(handler: Handler) -> Handler:
    """A bill is the largest thing that we take. The CSRF check would store any upload first."""

    def middleware(request: HttpRequest) -> HttpResponse:
        length = str(request.META.get("CONTENT_LENGTH", ""))
        if length.isdecimal() and int(length[:20]) > MOST_UPLOADED_BYTES + _FORM_BYTES:
            return JsonResponse({"detail": TOO_LARGE}, status=413)
        return handler(request)

    return middleware
