"""How often agents ask for jobs. The more of them there are, the less often each does."""

from datetime import datetime

from django.conf import settings

from core.reuse import Reused
from fleet.models import HostStatus, InstanceState
from training.models import Runner

_POLLS_A_SECOND = 50
_AGENTS_OWN_REST_S = 2
# Well within the time for which a host counts as asking, and is given work.
_LONGEST_REST_S = 15

_rest = Reused[float](is_large=bool)


def rest_seconds(now: datetime) -> float:
    """0 while agents' own pace will do."""
    return _rest.get(None, now, _for_those_who_ask)


def _for_those_who_ask() -> float:
    # Not only those heard lately, who are none after an outage, when all are about to ask.
    running = Runner.objects.filter(host__instance__state=InstanceState.RUNNING)
    asking = running.filter(host__status=HostStatus.ATTACHED).count()
    before_lost = settings.GPULEDGER_LOST_AFTER.total_seconds() / 4
    rest = min(asking / _POLLS_A_SECOND, _LONGEST_REST_S, before_lost)
    return float(rest) if rest > _AGENTS_OWN_REST_S else 0
