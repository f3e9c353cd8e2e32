import asyncio
import json

import pytest
from django.db import OperationalError, connections
from django.utils import timezone

from fleet.models import InboxItem
from fleet.telemetry import inbox
from gpuledger.asgi import behind_express_lanes
from tests.support.runs import Runs
from tests.support.world import claim
from training.models import Runner

pytestmark = pytest.mark.django_db(transaction=True)


class Lane:
    """In front of an ordinary view that answers 418, and keeps the bodies that reach it."""

    def __init__(self):
        self.passed_on, self.replies = [], []
        self._lane = behind_express_lanes(self._ordinary)

    async def _ordinary(self, scope, receive, send):
        body, message = b"", {"more_body": True}
        while message.get("more_body"):
            body += (message := await receive())["body"]
        self.passed_on.append(body)
        await send({"status": 418})

    async def _post(self, credential, body, *, leaves=False, host="testserver", to="reports"):
        headers = {"host": host, "authorization": f"Bearer {credential}"}
        headers["content-length"] = str(len(body))
        scope = {"path": f"/api/v1/agent/{to}/", "method": "POST", "query_string": b""}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]
        first = {"type": "http.request", "body": body[:10], "more_body": True}
        last = {"type": "http.disconnect" if leaves else "http.request", "body": body[10:]}
        incoming, outgoing = asyncio.Queue(), asyncio.Queue()
        for message in (first, last):
            incoming.put_nowait(message)
        await self._lane(scope, incoming.get, outgoing.put)
        status = None if outgoing.empty() else outgoing.get_nowait()["status"]
        if not outgoing.empty():
            self.replies.append(json.loads(outgoing.get_nowait()["body"]))
        return status

    def post(self, *requests, **how):
        """All at once. Returns their statuses."""

        async def together():
            return await asyncio.gather(*(self._post(*request, **how) for request in requests))

        try:
            return asyncio.run(together())
        finally:
            for lane in (self._lane, self._lane._ordinary):
                lane._thread.submit(connections.close_all).result()


@pytest.fixture
def lane(monkeypatch):
    monkeypatch.setattr("core.wakeups.cache.add", lambda *args: False)
    return Lane()


def request_of(agent, utilization=42):
    return agent.credential, json.dumps({"reports": [agent.build([utilization])]}).encode()


def test_reports_that_arrive_together_are_each_stored_for_their_own_host(world, lane):
    agents = {percent: world.enroll(f"node-{percent}") for percent in (10, 20, 30)}

    statuses = lane.post(*(request_of(agent, percent) for percent, agent in agents.items()))

    assert (statuses, InboxItem.objects.count(), lane.passed_on) == ([202] * 3, 3, [])
    assert lane.replies == [{"server_time": timezone.now().timestamp() * 1000}] * 3
    world.meter()
    assert [agent.gpus[0].latest["utilization"] for agent in agents.values()] == [10, 20, 30]


def test_what_it_will_not_take_goes_on_whole_and_holds_up_no_other(world, lane):
    good, retired = world.enroll("good"), world.enroll("retired")
    world.post(f"hosts/{retired.host_id}/retire")
    credential, body = request_of(good)
    refused = [
        request_of(retired),
        ("glh_unknown", body),
        (credential, b'{"reports": [{"times": []}]}'),
        (credential, body + b" " * inbox.SMALL_BODY_BYTES),
    ]

    statuses = lane.post(*refused, (credential, body))

    assert statuses == [418, 418, 418, 418, 202]
    assert sorted(lane.passed_on) == sorted(body for _, body in refused)
    assert list(InboxItem.objects.values_list("host", flat=True)) == [good.host_id]


def test_a_request_for_another_host_name_is_left_to_the_ordinary_view(world, lane, settings):
    request, settings.ALLOWED_HOSTS = request_of(world.enroll()), ["ledger.example.com"]

    assert lane.post(request, host="elsewhere.example.com") == [418]


def test_nothing_is_acknowledged_when_the_commit_fails(world, lane, monkeypatch):
    def fail(*arguments):
        raise OperationalError("disk full")

    request = request_of(world.enroll())
    monkeypatch.setattr(inbox.bulk, "insert", fail)

    assert (lane.post(request, request), lane.passed_on) == ([418, 418], [request[1]] * 2)


def test_half_a_report_from_a_sender_that_has_gone_is_dropped(world, lane):
    assert lane.post(request_of(world.enroll()), leaves=True) == [None]
    assert (InboxItem.objects.count(), lane.passed_on) == (0, [])


def test_only_an_attached_host_with_no_job_is_told_that_it_has_none(world, lane):
    runs = Runs(world)
    chosen, idle, stray = runs.host("chosen"), runs.host("idle", gpus=0), runs.host("stray", gpus=0)
    runs.start()
    assert chosen.jobs
    world.wait(seconds=10)
    newcomer, unattached = world.enroll("newcomer"), world.enroll("ec2", cloud=claim("i-0123abcd"))

    def poll(agent, **more):
        body = {"time": 1_800_000_000_000, "address": "10.9.9.9"} | more
        return agent.credential, json.dumps(body).encode()

    statuses = lane.post(
        poll(idle.agent),
        poll(idle.agent),
        poll(newcomer),
        poll(chosen.agent),
        poll(stray.agent, jobs=[{"id": "0" * 32}]),
        poll(stray.agent, time="noon"),
        poll(unattached),
        to="jobs",
    )

    assert (statuses, lane.replies) == ([200] * 3 + [418] * 4, [{"jobs": []}] * 3)
    heard = Runner.objects.filter(heard_at=timezone.now()).values_list("host", "address")
    assert dict(heard) == dict.fromkeys([idle.agent.host_id, newcomer.host_id], "10.9.9.9")
