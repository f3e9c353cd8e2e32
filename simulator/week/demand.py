"""What a made-up company asks of its 200 GPUs in a week. The same seed gives the same week."""

import math
import random
from dataclasses import dataclass
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from core.periods import DAY, HOUR, from_seconds, to_seconds
from training.models import Priority

ZONE = "America/New_York"
# A Monday. The clocks go back on its Sunday.
START = to_seconds(datetime(2026, 10, 26, tzinfo=UTC))
WEEK = 7 * DAY
TEAMS = ("vision", "speech", "language")
QUOTAS = {"vision": 64, "speech": 48}
REPLICAS = 10

_PRIORITIES = dict(zip(Priority.values, (2, 10, 50, 26, 12), strict=True))
# GPUs on each node, and nodes.
_SIZES = {(1, 1): 40, (2, 1): 20, (4, 1): 18, (8, 1): 15, (8, 2): 5, (8, 4): 2}
_RUNS_AN_HOUR_AT_WORK, _RUNS_AN_HOUR_OTHERWISE = 11.0, 1.5


@dataclass(frozen=True)
class Wish:
    at: int
    team: str
    priority: str
    gpus: int
    nodes: int
    seconds: int
    """Of work."""
    max_hours: int
    off_peak: bool
    crashes: int
    """How often its own code fails, halfway through. It may restart once."""

    @property
    def ends_as(self) -> str:
        return "failed" if self.crashes > 1 else "succeeded"


def _local(second: int) -> datetime:
    return from_seconds(second).astimezone(ZoneInfo(ZONE))


def wishes(seed: int, start: int, end: int, haste: float = 1) -> list[Wish]:
    """With haste, runs come that much more often, and are that much shorter."""
    rng, found, at = random.Random(seed), [], start
    while (at := at + math.ceil(rng.expovariate(haste * _RUNS_AN_HOUR_AT_WORK / HOUR))) < end:
        at_work = _local(at).weekday() < 5 and 9 <= _local(at).hour < 18
        if at_work or rng.random() < _RUNS_AN_HOUR_OTHERWISE / _RUNS_AN_HOUR_AT_WORK:
            found.append(_wish(rng, at, haste))
    return found


def _wish(rng: random.Random, at: int, haste: float) -> Wish:
    [priority] = rng.choices(list(_PRIORITIES), list(_PRIORITIES.values()))
    [(gpus, nodes)] = rng.choices(list(_SIZES), list(_SIZES.values()))
    hours = min(20.0, max(0.1, rng.lognormvariate(math.log(2.5), 0.9)))
    patient = priority in (Priority.LOW, Priority.BACKGROUND)
    return Wish(
        at,
        rng.choice(TEAMS),
        priority,
        gpus,
        nodes,
        round(hours * HOUR / haste),
        max_hours=math.ceil(2 * hours + 2),
        off_peak=patient and rng.random() < 0.5,
        crashes=rng.choices([0, 1, 2], [93, 5, 2])[0],
    )


def serving(second: int) -> float:
    """How many replicas would be fully busy. It peaks at 14:00, and is lower at the weekend."""
    local = _local(second)
    daylight = (1 + math.cos((local.hour + local.minute / 60 - 14) / 24 * math.tau)) / 2
    ripple = 1 + 0.06 * math.sin(second / 1300) + 0.04 * math.sin(second / 470)
    return (0.8 + (6.0 if local.weekday() < 5 else 3.0) * daylight**2) * ripple
