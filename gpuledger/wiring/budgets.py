"""Routes, hooks and tasks that are still to be moved to their usual places."""

from typing import Any

# Celery task name: (queue, seconds between sweeps or None). Define the @shared_task here too.
SCHEDULE: dict[str, tuple[str, int | None]] = {}


def pages() -> list[Any]:
    """path(...) entries, as in billing/pages/urls.py. Import views inside the function."""
    from django.urls import path

    from billing.pages import holds

    return [
        path("budgets/held/", holds.hold_list, name="holds"),
        path("budgets/held/<int:pk>/", holds.hold, name="hold"),
        path("budgets/held/<int:pk>/approve/", holds.approve, name="approve_hold"),
        path("budgets/held/<int:pk>/decline/", holds.decline, name="decline_hold"),
    ]


def resources() -> dict[str, Any]:
    """Router prefix to viewset, as in gpuledger/api_urls.py."""
    from billing.api import holds

    return {"holds": holds.Holds}


def api() -> list[Any]:
    """path(...) entries under /api/v1/."""
    return []


def ready() -> None:
    """What an AppConfig.ready() should do: register hooks and attention sources."""
    from billing import commitments, enforcement, holds
    from core import attention
    from fleet import admission, control
    from fleet.launching import budgeting as launch_budgeting
    from training import budgeting

    # fleet
    admission.on_reconsider(control.hasten_held)
    admission.on_reconsider(launch_budgeting.hasten_held)
    # billing
    admission.register(enforcement.BudgetGate())
    attention.register(holds.awaiting_a_decision)
    # training
    admission.on_reconsider(budgeting.hasten_held)
    commitments.register(budgeting.admitted_work)
