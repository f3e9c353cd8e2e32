"""How often agents ask for jobs. The more of them there are, the less often each does."""

from datetime import datetime, timedelta

from django.conf import settings

from core.reuse import Reused
from training.models import Runner

_POLLS_A_SECOND = 50
_AGENTS_OWN_REST_S = 2
# Well within the time for which a host counts as asking, and is given work.
_LONGEST_REST_S = 15
_COUNTED_FOR = timedelta(minutes=1)

_rest = Reused[float](is_large=bool)


def rest_seconds(now: datetime) -> float:
    """0 while agents' own pace will do."""
    return _rest.get(None, now, lambda: _for_those_asking(now))


def _for_those_asking(now: datetime) -> float:
    asking = Runner.objects.filter(heard_at__gt=now - _COUNTED_FOR).count()
    before_lost = settings.GPULEDGER_LOST_AFTER.total_seconds() / 4
    rest = min(asking / _POLLS_A_SECOND, _LONGEST_REST_S, before_lost)
    return float(rest) if rest > _AGENTS_OWN_REST_S else 0
