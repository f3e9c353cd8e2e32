"""Routes, hooks and tasks that are still to be moved to their usual places."""

from typing import Any

from django.urls import path

# Celery task name: (queue, seconds between sweeps or None). Define the @shared_task here too.
SCHEDULE: dict[str, tuple[str, int | None]] = {}


def pages() -> list[Any]:
    """path(...) entries, as in billing/pages/urls.py. Import views inside the function."""
    from billing.pages import usage_import

    return [
        path("spend/entries/import/", usage_import.import_usage, name="import_usage"),
        path("spend/entries/import/template/", usage_import.template, name="usage_template"),
        path("spend/entries/import/<int:pk>/undo/", usage_import.undo, name="undo_usage_import"),
    ]


def resources() -> dict[str, Any]:
    """Router prefix to viewset, as in gpuledger/api_urls.py."""
    from billing.api import usage_import

    return {"usage-imports": usage_import.UsageImports}


def api() -> list[Any]:
    """path(...) entries under /api/v1/."""
    from billing.api import usage_import

    return [path("usage/import/", usage_import.ImportUsage.as_view(), name="import_usage")]


def ready() -> None:
    """What an AppConfig.ready() should do: register hooks and attention sources."""
