import pytest
from django.apps import apps
from django.core.management.color import no_style
from django.db import connection, transaction

from core.models import User
from tests.support import sample_data
from tests.support.sample_data import SmallCloud


class _Snapshot:
    """The sample data as it was first built. Inserting its rows takes a tenth of the time."""

    def __init__(self):
        self.secrets, self._launched = sample_data.build(), dict(SmallCloud.launched)
        self._rows = {
            model: list(model._base_manager.defer(None).order_by("pk"))
            for model in apps.get_models(include_auto_created=True)
            if model._meta.app_label not in ("auth", "contenttypes")  # migrating fills these
        }

    @transaction.atomic
    def restore(self):
        SmallCloud.launched.clear()
        SmallCloud.launched.update(self._launched)
        for model, rows in self._rows.items():
            model._base_manager.bulk_create(rows)
        if resets := connection.ops.sequence_reset_sql(no_style(), self._rows):
            with connection.cursor() as cursor:
                cursor.execute("".join(resets))


_snapshots = []


@pytest.fixture
def sample(db, clock, settings):
    settings.GPULEDGER_CLOUD = f"{sample_data.__name__}.SmallCloud"
    if User.objects.exists():  # an earlier fixture has made rows, and a copy could clash with them
        return sample_data.build()
    if _snapshots:
        _snapshots[0].restore()
    else:
        _snapshots.append(_Snapshot())
    return _snapshots[0].secrets


@pytest.fixture
def cookie_sessions(settings):
    """For sweeps, which would read the same session's row thousands of times."""
    settings.SESSION_ENGINE = "django.contrib.sessions.backends.signed_cookies"
