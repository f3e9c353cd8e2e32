"""Routes, hooks and tasks that are still to be moved to their usual places."""

from typing import Any

from celery import shared_task
from django.urls import path

# Celery task name: (queue, seconds between sweeps or None). Define the @shared_task here too.
SCHEDULE: dict[str, tuple[str, int | None]] = {"billing.review_idle": ("bulk", 30)}


@shared_task(name="billing.review_idle")
def review_idle() -> None:
    from billing.waste.idle import review

    review.run()


def pages() -> list[Any]:
    from billing.pages import idle_rules, waste

    rule = "spend/waste/rules/<int:pk>/"
    return [
        path("spend/waste/", waste.waste, name="waste"),
        path("spend/waste/rules/", idle_rules.rule_list, name="idle_rules"),
        path("spend/waste/rules/new/", idle_rules.edit_rule, name="new_idle_rule"),
        path(rule, idle_rules.rule_page, name="idle_rule"),
        path(rule + "edit/", idle_rules.edit_rule, name="edit_idle_rule"),
        path(rule + "go-live/", idle_rules.go_live, name="idle_rule_go_live"),
        path(rule + "dry-run/", idle_rules.return_to_dry_run, name="idle_rule_dry_run"),
        path(rule + "delete/", idle_rules.delete_rule, name="delete_idle_rule"),
    ]


def resources() -> dict[str, Any]:
    from billing.api import idle_rules

    return {"idle-rules": idle_rules.IdleRules, "idle-spells": idle_rules.IdleSpells}


def api() -> list[Any]:
    from billing.api import waste

    return [
        path("waste/", waste.WasteFindings.as_view(), name="waste-findings"),
        path("waste/summary/", waste.WasteSummary.as_view(), name="waste-summary"),
    ]


def ready() -> None:
    from billing.waste import episodes, leaks
    from billing.waste.idle import notices, survey
    from core import attention
    from training import waste

    # For BillingConfig.ready()
    episodes.register(leaks.leaks)
    attention.register(notices.idle_instances)
    # For TrainingConfig.ready()
    episodes.register(waste.episodes)
    survey.spare(waste.machines_at_work)
