"""The runs that wait, in the order that they are served."""

from django.http import HttpResponse
from django.shortcuts import render
from django.utils import timezone

from core.access import Can
from core.pages.base import Request, page_of, requires
from training.planning.planner import Planner
from training.scheduling import standing


@requires(Can.READ)
def queue_page(request: Request) -> HttpResponse:
    planner = Planner(timezone.now())
    waiting = standing.waiting(planner)
    page = page_of(request, waiting)
    standing.fetch_names(page)
    context = {
        "page": page,
        "now": planner.now,
        "gpus_wanted": sum(one.run.total_gpus for one in waiting),
        "postponed": sum(bool(one.entry.postponed) for one in waiting),
        "load": planner.load,
        "load_percent": 100 * planner.load.share,
        "period": standing.period(planner.peak, planner.now),
        "quotas": standing.quotas_in_use(),
    }
    return render(request, "runs/queue.html", context)
