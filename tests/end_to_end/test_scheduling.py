"""Preemption, and a pool on moto, with a real server, real agents and real jobs."""

from contextlib import ExitStack

import pytest

from tests.end_to_end.example import QUICK_PYTHON, SETUP, STEPS, TINY, weights_in
from tests.end_to_end.operated import OperatedAccount
from tests.support.nvml import Standin
from tests.support.server import Server, eventually, fetch

AT_ONCE = {"scale_up_window": 0, "scale_down_window": 0, "scale_up_period": 1}
AT_ONCE |= {"scale_down_period": 1, "target_queue_depth": 1}


@pytest.fixture(scope="module")
def account(tmp_path_factory, moto_process):
    moto_process.reset()
    env = {"AWS_ENDPOINT_URL": moto_process.url, "GPULEDGER_SYNC_SECONDS": "3"}
    with Server(tmp_path_factory.mktemp("server"), "production", env=env) as server:
        server.start().api.post("teams/", name="vision")
        yield OperatedAccount(server, moto_process)


def submit(api, name, command, **fields):
    asked = {"name": name, "team": "vision", "command": command, "max_hours": "0.2"}
    return f"runs/{api.post('runs/', **asked | fields)['id']}/"


def until(api, route, check):
    return eventually(lambda: check(shown := api.get(route)) and shown)


def log(api, route):
    return fetch(f"{api.url}/api/v1/{route}logs/", token=api.token)[1].decode()


def test_a_low_priority_run_makes_way_and_ends_with_the_same_weights(
    account, repository, uninterrupted, tmp_path
):
    api = account.api
    agent = account.server.start_agent(Standin(tmp_path, "t4-idle"), "--allow-runs")
    code = {"git_url": repository, "setup": SETUP, "env": {"PYTHONPATH": str(QUICK_PYTHON)}}
    command = f"python train.py {TINY} --step-delay $delay"
    low = submit(api, "sweep", command, priority="low", market="existing", max_recoveries=0, **code)
    until(api, low, lambda run: (run["step"] or 0) >= 3)

    high = submit(api, "fix", 'echo "$GPULEDGER_PLAN"', priority="high", market="existing")
    first, second = until(api, low, lambda run: run["ended_at"])["attempts"]
    [between] = api.get(high)["attempts"]
    agent.kill()

    assert [one["outcome"] for one in (first, between, second)] == [
        "displaced",
        "succeeded",
        "succeeded",
    ]
    assert first["ended_at"] <= between["placed_at"] <= between["ended_at"] <= second["placed_at"]
    assert 3 <= first["step"] == second["resumed_step"] < STEPS
    assert weights_in(log(api, low)) == uninterrupted(1)
    assert '"priority_score": 0.75' in log(api, high)


def test_a_pool_grows_for_waiting_runs_and_shrinks_once_they_have_ended(account, tmp_path):
    api, gate = account.api, tmp_path / "gate"
    sizes = {"min_size": 0, "max_size": 2} | AT_ONCE
    pool = api.post("pools/", name="batch", profile="default", preset="gpu_standard", **sizes)

    def at_aws():
        return [instance["State"]["Name"] for instance in account.at_aws("batch")]

    def machines():
        rows = [row for row in api.list("instances/") if row["name"] == "batch"]
        return len(rows) == 2 and rows

    waits = f"until [ -e {gate} ]; do sleep 0.2; done"
    routes = [submit(api, name, waits, pool="batch") for name in ("a", "b")]
    with ExitStack() as stack:
        for row in eventually(machines):
            stack.enter_context(account.booted(row, name=row["provider_id"]))
        for route in routes:
            until(api, route, lambda run: run["state"] == "running")
        assert at_aws() == ["running", "running"]

        gate.touch()
        eventually(lambda: at_aws() == ["terminated", "terminated"])

    assert [api.get(route)["state"] for route in routes] == ["succeeded", "succeeded"]
    actions = [one["action"] for one in api.list(f"pools/{pool['id']}/decisions/")]
    assert {"scale_up", "launch", "scale_down", "terminate"} <= set(actions)
