from django.urls import path
from django.views.generic import RedirectView

urlpatterns = [path("runs/<int:pk>/", RedirectView.as_view(url="/api/v1/runs/%(pk)s/"), name="run")]
