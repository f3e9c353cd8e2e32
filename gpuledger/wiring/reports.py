"""Routes, hooks and tasks that are still to be moved to their usual places."""

from typing import Any

from celery import shared_task
from django.urls import path
from django.utils import timezone

# Celery task name: (queue, seconds between sweeps or None). Define the @shared_task here too.
SCHEDULE: dict[str, tuple[str, int | None]] = {"billing.weekly_mail": ("bulk", 600)}


@shared_task(name="billing.weekly_mail")
def weekly_mail() -> None:
    from billing.reports import weekly

    weekly.send_due(timezone.now())


def pages() -> list[Any]:
    from billing.pages import statements
    from core.pages import people

    return [
        path("spend/focus/", statements.focus_export, name="focus"),
        path("spend/statements/", statements.statement_list, name="statements"),
        path("spend/statements/print/", statements.statement, name="statement"),
        path("spend/statements/close/", statements.close_month, name="close_month"),
        path("spend/statements/<int:pk>/reopen/", statements.reopen_month, name="reopen_month"),
        path("settings/profile/weekly-mail/", people.weekly_mail, name="weekly_mail"),
    ]


def resources() -> dict[str, Any]:
    from billing.api import reports

    return {"closed-months": reports.ClosedMonths}


def api() -> list[Any]:
    from billing.api import reports
    from core.api import people

    return [
        path("spend/explore/", reports.Explore.as_view(), name="explore"),
        path("spend/statements/", reports.Statements.as_view(), name="statements"),
        path("spend/focus/", reports.Focus.as_view(), name="focus"),
        path("profile/", people.Profile.as_view(), name="profile"),
    ]


def ready() -> None:
    """What an AppConfig.ready() should do: register hooks and attention sources."""
