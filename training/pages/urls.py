from django.urls import path

from training import wiring_planning, wiring_pools
from training.pages import listing, log, recommending, submitting, watching

urlpatterns = [
    path("recommend/", recommending.recommend, name="recommend"),
    path("runs/", listing.run_list, name="runs"),
    path("runs/labelled/", listing.labelled, name="run_labelled"),
    path("runs/new/", submitting.submit, name="new_run"),
    path("runs/new/preview/", submitting.preview, name="preview_run"),
    path("runs/<int:pk>/", watching.run_page, name="run"),
    path("runs/<int:pk>/log/", log.follow, name="run_log"),
    path("runs/<int:pk>/cancel/", watching.cancel, name="cancel_run"),
    path("runs/<int:pk>/clone/", submitting.submit, name="clone_run"),
    path("runs/<int:pk>/continue/", submitting.submit, {"resume": True}, name="continue_run"),
]
urlpatterns += [*wiring_pools.PAGES, *wiring_planning.PAGES]
