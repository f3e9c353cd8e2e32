from typing import Any

from django.urls import path

from training.api import plans as plans_api
from training.api import queue as queue_api
from training.pages import plans, queue, scheduling

PAGES: list[Any] = [
    path("runs/queue/", queue.queue_page, name="queue"),
    path("runs/plan/", plans.ask, name="allocation_plan"),
    path("settings/scheduling/", scheduling.overview, name="scheduling"),
    path("settings/scheduling/policy/", scheduling.edit_policy, name="edit_policy"),
    path("settings/scheduling/quotas/new/", scheduling.edit_quota, name="new_quota"),
    path("settings/scheduling/quotas/<int:pk>/", scheduling.edit_quota, name="edit_quota"),
    path(
        "settings/scheduling/quotas/<int:pk>/delete/", scheduling.delete_quota, name="delete_quota"
    ),
]
RESOURCES: dict[str, Any] = {"quotas": queue_api.Quotas}
API: list[Any] = [
    path("allocation-plans/", plans_api.AllocationPlans.as_view(), name="allocation-plans"),
    path("allocation-policy/", plans_api.AllocationPolicyView.as_view(), name="allocation-policy"),
    path("queue/", queue_api.Queue.as_view(), name="queue"),
]
