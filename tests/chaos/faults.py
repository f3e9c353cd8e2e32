"""What can go wrong, and a seeded plan of when. Each fault lasts until its block is left."""

import random
import time
from contextlib import contextmanager

from tests.support.server import eventually

_SKEWS_S = (20 * 60, -2 * 3600, 5 * 3600, -90)


class Faults:
    def __init__(self, installation, load, chance):
        self._site, self._load, self._chance = installation, load, chance
        self._skews = 0

    def kill_web(self):
        return self._killed(self._chance.choice(list(self._site.webs.values())))

    def kill_every_web(self):
        return self._killed(*self._site.webs.values())

    def kill_worker(self):
        return self._killed(self._chance.choice(self._site.workers))

    def kill_beat(self):
        return self._killed(self._site.beat)

    def kill_redis(self):
        return self._killed(self._site.redis)

    @contextmanager
    def kill_redis_before_work(self):
        """Everything must be accepted without it, and every wake-up is lost."""
        with self._killed(self._site.redis):
            statuses = self._site.door.statuses
            accepted = statuses[202]
            self._load.cross_a_budget()
            self._load.launch()
            eventually(lambda: statuses[202] > accepted + 3)
            yield

    def kill_postgresql(self):
        self._site.door.database_away = True
        return self._killed(self._site.postgresql)

    def kill_agent(self):
        return self._killed(self._chance.choice(self._site.agents))

    @contextmanager
    def skew_agent(self):
        """It starts with a wrong clock, and is killed again, perhaps before it learns the time."""
        self._site.skew_s = _SKEWS_S[self._skews % len(_SKEWS_S)]
        self._skews += 1
        agent = self._site.skewed
        agent.kill()
        while not agent.revive():
            time.sleep(0.2)
        time.sleep(3)
        agent.kill()
        yield

    @contextmanager
    def fill_database_disk(self):
        site = self._site
        site.door.database_away = True
        holder = site.postgresql or next(iter(site.webs.values()))
        with self._full(holder):
            time.sleep(3)
            yield

    def fill_agent_disk(self):
        return self._full(self._site.skewed)

    @contextmanager
    def stop_mail_server(self):
        self._site.mail.stop()
        self._load.cross_a_budget()
        yield
        self._site.mail.start()

    def throttle_aws(self):
        return self._aws_is("throttling")

    def hang_aws(self):
        return self._aws_is("hanging")

    @contextmanager
    def lose_launch_reply(self):
        with self._site.aws.launch_trap.catching(self._load.launch):
            pass
        yield

    def kill_workers_in_launch(self):
        return self._killed_in(self._site.aws.launch_trap, self._load.launch, *self._workers)

    def kill_workers_in_mail(self):
        return self._killed_in(self._site.mail.trap, self._load.cross_a_budget, *self._workers)

    def kill_postgresql_in_launch(self):
        site = self._site
        site.door.database_away = True
        return self._killed_in(site.aws.launch_trap, self._load.launch, site.postgresql)

    def kill_postgresql_in_mail(self):
        site = self._site
        site.door.database_away = True
        return self._killed_in(site.mail.trap, self._load.cross_a_budget, site.postgresql)

    @property
    def _workers(self):
        return self._site.workers or self._site.webs.values()

    @contextmanager
    def _killed(self, *services):
        for service in services:
            service.kill()
        yield
        for service in services:
            service.revive()

    @contextmanager
    def _killed_in(self, trap, lure, *services):
        with trap.catching(lure):
            for service in services:
                service.kill()
        yield

    @contextmanager
    def _full(self, service):
        service.limit_files(100)
        yield
        service.limit_files("unlimited")

    @contextmanager
    def _aws_is(self, state):
        setattr(self._site.aws, state, True)
        self._load.launch()
        yield
        setattr(self._site.aws, state, False)


OUTSIDE = ("stop_mail_server", "throttle_aws", "hang_aws")
"""These last until everything else in their round has recovered."""

EMBEDDED_PLAN = (
    ("kill_workers_in_launch", "kill_agent"),
    ("fill_database_disk",),
    ("kill_workers_in_mail",),
)
"""Its workers are threads of the server, so each of these kills is of that."""

_KILLS = ("web", "worker", "beat", "redis", "postgresql", "agent")
# One of these opens each round, while everything is up. With each, whom it kills.
_OPENINGS = {
    **{(name,): () for name in OUTSIDE},
    ("fill_database_disk",): (),
    ("fill_agent_disk", "kill_every_web"): ("web", "web"),
    ("skew_agent",): ("agent", "agent"),
    ("kill_every_web", "skew_agent"): ("web", "web", "agent", "agent"),
    ("kill_redis_before_work",): ("redis",),
    ("lose_launch_reply",): (),
    ("kill_workers_in_launch",): ("worker", "worker"),
    ("kill_workers_in_mail",): ("worker", "worker"),
    ("kill_postgresql_in_launch",): ("postgresql",),
    ("kill_postgresql_in_mail",): ("postgresql",),
}
_AT_ONCE = 3


def plan(kills, seed):
    """Rounds for production mode, with every fault and at least this many kills."""
    chance = random.Random(seed)
    deck = _dealt(_KILLS, chance)
    for played, opening in enumerate(_dealt(list(_OPENINGS), chance)):
        if kills <= 0 and played >= len(_OPENINGS):
            return
        dead = _OPENINGS[opening]
        # PostgreSQL ends by itself on a full disk.
        spared = ("postgresql",) if "fill_database_disk" in opening else dead
        drawn = dict.fromkeys(next(deck) for _ in range(_AT_ONCE))
        victims = [victim for victim in drawn if victim not in spared]
        yield [*opening, *(f"kill_{victim}" for victim in victims)]
        kills -= len(dead) + len(victims)


def _dealt(cards, chance):
    while True:
        yield from chance.sample(cards, len(cards))
