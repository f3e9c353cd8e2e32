"""The example on moto spot, through real agents, S3 and interruptions, in production mode."""

import os
import signal
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from tests.end_to_end.example import QUICK_PYTHON, SETUP, STEPS, TINY, weights_in
from tests.end_to_end.operated import OperatedAccount
from tests.support.server import Server, eventually, fetch

KEYS = {"AWS_ACCESS_KEY_ID": "testing-id", "AWS_SECRET_ACCESS_KEY": "testing-key"}


@pytest.fixture(scope="module")
def server(tmp_path_factory, moto_process):
    moto_process.reset()
    env = {"AWS_ENDPOINT_URL": moto_process.url, "GPULEDGER_SYNC_SECONDS": "3"}
    with Server(tmp_path_factory.mktemp("server"), "production", env=env) as server:
        yield server.start()


@pytest.fixture(scope="module")
def account(server, moto_process):
    moto_process.client("s3").create_bucket(Bucket="models")
    server.api.post("teams/", name="vision")
    return OperatedAccount(server, moto_process)


class SpotRun:
    def __init__(self, account, moto, repository, stack):
        self.account, self.api, self.moto = account, account.api, moto
        self.repository, self.stack, self.machines = repository, stack, {}

    def submit(self, script="train.py", env=None, **fields):
        self.id = self.api.post(
            "runs/",
            name="sums",
            team="vision",
            git_url=self.repository,
            git_ref="main",
            setup=SETUP,
            command=f"python {script} {TINY} --step-delay $delay",
            env={"PYTHONPATH": str(QUICK_PYTHON)} | (env or {}),
            secrets=KEYS,
            market="spot",
            instance_types=["g4dn.xlarge"],
            checkpoint_place="s3://models/runs",
            max_hours="0.2",
            **fields,
        )["id"]
        return self.boot(fields.get("nodes", 1))

    @property
    def shown(self):
        return self.api.get(f"runs/{self.id}/")

    @property
    def log(self):
        return fetch(f"{self.api.url}/api/v1/runs/{self.id}/logs/", token=self.api.token)[
            1
        ].decode()

    @property
    def instances(self):
        return [row for row in self.api.list("instances/") if row["name"] == f"sums #{self.id}"]

    def until(self, check):
        def holds():
            shown = self.shown
            assert check(shown) or not shown["ended_at"], f"{shown['reason']}\n{self.log}"
            return check(shown) and shown

        return eventually(holds)

    def boot(self, count=1):
        def new():
            rows = [row for row in self.instances if row["provider_id"] not in self.machines]
            return len(rows) == count and rows

        for row in (rows := eventually(new)):
            booted = self.account.booted(row, name=row["provider_id"])
            self.machines[row["provider_id"]] = self.stack.enter_context(booted)
        return rows[0]["provider_id"]

    def give_notice(self, provider_id):
        """Returns the step that it saved."""
        self.until(lambda run: (run["checkpoint_step"] or 0) >= 10)
        self.machines[provider_id].interrupt(datetime.now(UTC) + timedelta(seconds=120))
        shown = self.until(lambda run: run["attempts"][0]["outcome"])
        assert shown["state"] == "preempted"
        return shown["checkpoint_step"]

    def reclaim(self, provider_id):
        self.machines[provider_id].agent.kill()
        self.moto.client("ec2").terminate_instances(InstanceIds=[provider_id])

    def finish(self, outcome, machines):
        """Checks what holds for every case, and returns the attempts."""
        shown = self.until(lambda run: run["state"] == "succeeded")
        assert [attempt["outcome"] for attempt in shown["attempts"]] == [outcome, "succeeded"]
        assert (shown["step"], shown["checkpoint_step"]) == (STEPS, STEPS)

        def all_charged_to_it():
            costs = [Decimal(row["cost_to_date"]) for row in self.instances]
            ended = all(row["state"] == "terminated" for row in self.instances)
            return ended and min(costs) > 0 and Decimal(self.shown["cost"]) == sum(costs)

        eventually(all_charged_to_it)
        at_aws = self.account.at_aws(f"sums #{self.id}")
        assert [(i["State"]["Name"], i["InstanceLifecycle"]) for i in at_aws] == [
            ("terminated", "spot")
        ] * machines
        return shown["attempts"]


@pytest.fixture
def run(account, moto_process, repository):
    with ExitStack() as stack:
        yield (run := SpotRun(account, moto_process, repository, stack))
        if not run.shown["ended_at"]:
            account.api.post(f"runs/{run.id}/cancel/", save_first=False)
            eventually(lambda: run.shown["ended_at"])


@pytest.mark.parametrize(
    ("nodes", "processes"),
    [(1, 1), (2, 1), (1, 3)],
    ids=["one process", "two ranks on two agents", "three ranks on one"],
)
def test_an_interrupted_run_loses_no_step_and_ends_with_the_same_weights(
    run, uninterrupted, nodes, processes
):
    run.submit(nodes=nodes, processes_per_node=processes)
    # The last node, so that the one that writes the checkpoint must hear of it from the other.
    placed = run.until(lambda shown: shown["attempts"])
    noticed = placed["attempts"][0]["nodes"][-1]["provider_id"]

    saved = run.give_notice(noticed)
    run.reclaim(noticed)
    run.boot()
    first, second = run.finish("preempted", machines=nodes + 1)

    assert 10 <= saved == first["step"] == second["resumed_step"] < STEPS
    assert weights_in(run.log) == uninterrupted(nodes * processes)


def test_a_machine_that_dies_in_a_save_resumes_from_the_one_before(run, uninterrupted, tmp_path):
    pid_file = tmp_path / "pid"
    machine = run.submit("hanging_save.py", env={"PID_FILE": str(pid_file)})
    run.until(lambda _: pid_file.exists() and pid_file.read_text())

    run.reclaim(machine)
    os.kill(int(pid_file.read_text()), signal.SIGKILL)
    run.boot()
    _, second = run.finish("host_lost", machines=2)

    assert second["resumed_step"] == 10
    assert weights_in(run.log) == uninterrupted(1)


def test_a_flipped_byte_costs_only_the_steps_since_the_checkpoint_before(run, uninterrupted):
    machine = run.submit()
    run.until(lambda shown: (shown["step"] or 0) > 10)
    saved = run.give_notice(machine)
    run.reclaim(machine)
    s3 = run.moto.client("s3")
    newest = {"Bucket": "models", "Key": run.shown["checkpoint_path"].removeprefix("s3://models/")}
    content = bytearray(s3.get_object(**newest)["Body"].read())
    content[len(content) // 2] ^= 1
    s3.put_object(**newest, Body=bytes(content))

    run.boot()
    _, second = run.finish("preempted", machines=2)

    assert second["resumed_step"] == (saved - 1) // 10 * 10
    assert any("Damaged" in entry["text"] for entry in run.api.list(f"runs/{run.id}/timeline/"))
    assert weights_in(run.log) == uninterrupted(1)
