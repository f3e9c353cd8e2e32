"""The load balancer. Every client comes through it, so it knows what was acknowledged."""

import json
import random
import time
from collections import Counter

from tests.chaos.relay import Relay, Reply, forward

_REPLIES_LOST = 0.03


class FrontDoor(Relay):
    def __init__(self, port, web_ports, seed):
        """`web_ports` gives the ports of the web servers that are up."""
        super().__init__(port)
        self._web_ports, self._random = web_ports, random.Random(seed)
        self.database_away = False
        self.offered = []
        """Each report each time that it came, with `received_ms` and `acknowledged`."""
        self.statuses, self.bad_replies = Counter(), []

    def answer(self, request):
        if not (ports := self._web_ports()):
            return Reply(502, {}, b"No web server is up.")
        received_ms, excused = round(time.time() * 1000), self.database_away
        reply = forward(request, self._random.choice(ports))
        if reply:
            self.judge(request, reply, excused or self.database_away)
        if request.path == "/api/v1/agent/reports/":
            acknowledged = bool(reply) and reply.status == 202
            seen = {"received_ms": received_ms, "acknowledged": acknowledged}
            self.offered += [report | seen for report in json.loads(request.body)["reports"]]
            if self._random.random() < _REPLIES_LOST:
                return None
        return reply

    def judge(self, request, reply, database_away):
        self.statuses[reply.status] += 1
        fair = database_away and reply.status == 503 and "retry-after" in reply.headers
        if reply.status >= 400 and not fair:
            answer = reply.body[:100].decode(errors="replace")
            self.bad_replies.append(f"{request.path} answered {reply.status}: {answer!r}")
