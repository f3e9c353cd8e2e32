"""Routes, hooks and tasks that are still to be moved to their usual places."""

from typing import Any

# Celery task name: (queue, seconds between sweeps or None). Define the @shared_task here too.
SCHEDULE: dict[str, tuple[str, int | None]] = {}


def pages() -> list[Any]:
    """path(...) entries, as in billing/pages/urls.py. Import views inside the function."""
    return []


def resources() -> dict[str, Any]:
    """Router prefix to viewset, as in gpuledger/api_urls.py."""
    return {}


def api() -> list[Any]:
    """path(...) entries under /api/v1/."""
    return []


def ready() -> None:
    """What an AppConfig.ready() should do: register hooks and attention sources."""
