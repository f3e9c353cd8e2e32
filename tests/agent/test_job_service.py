"""The installed form, with a thread doing what systemd does for `Accept=yes`."""

import contextlib
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from gpuledger_agent import distribution
from tests.agent.scheduler import packed

NOBODY = 65534
SYSTEM_PYTHON = "/usr/bin/python3"
CAN_CHANGE_USER = os.getuid() == 0 and Path(SYSTEM_PYTHON).exists()


@pytest.fixture
def root():
    """Unlike tmp_path, other users can enter it."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.fixture
def service(root):
    unit = (Path(distribution.__file__).parent / "templates/gpuledger-job@.service").read_text()
    unit = unit.replace("/usr/local/bin", str(root)).replace("/var/lib", str(root))
    unit = unit.replace("${GPULEDGER_PYTHON}", SYSTEM_PYTHON if CAN_CHANGE_USER else sys.executable)
    settings = [line.split("=", 1) for line in unit.splitlines() if "=" in line]
    env = dict(value.split("=") for key, value in settings if key == "Environment")
    user = {"user": NOBODY, "group": NOBODY, "extra_groups": []} if CAN_CHANGE_USER else {}
    (root / "gpuledger-agent").write_bytes(distribution.single_file())
    (root / "gpuledger-job").mkdir()
    (root / "gpuledger-job").chmod(0o777)
    keepers = []

    def serve():
        with contextlib.suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    command = shlex.split(dict(settings)["ExecStart"])
                    keepers.append(
                        subprocess.Popen(command, stdin=connection, env=env, cwd="/", **user)
                    )

    with socket.create_server(str(root / "socket"), family=socket.AF_UNIX) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield {"GPULEDGER_KEEPER_SOCKET": str(root / "socket")}
        listener.shutdown(socket.SHUT_RDWR)
    for keeper in keepers:
        keeper.terminate()
        keeper.wait(30)


def test_a_job_that_the_service_runs_outlives_the_agent(scheduler, runner, service, root):
    script = b'echo ready $$; until [ -e go ]; do sleep 0.05; done; echo "$GPULEDGER_CHECKPOINTS"'
    job = scheduler.add("sh run.sh", upload=packed(("run.sh", script)))
    agent = runner(env=service)
    job.ready()
    agent.stop(signal.SIGKILL)
    runner(env=service)
    job.release()

    assert job.ending() == ("succeeded", 0)
    assert job.output[1:] == [str(root / "gpuledger-job/checkpoints/run-12")]


@pytest.mark.skipif(not CAN_CHANGE_USER, reason="Only root can start a process as another user.")
def test_a_job_that_the_service_runs_cannot_read_the_agents_files(scheduler, runner, service, root):
    state = root / "state"
    state.mkdir()
    state.chmod(0o711)
    (state / "public").write_text("readable\n")
    (state / "public").chmod(0o644)
    job = scheduler.add(f"id -u; cat {state}/public {state}/state.json")
    job.spec.command += f" {state}/jobs/{job.id}/status"
    runner("--state-dir", str(state), env=service)

    assert job.ending() == ("failed", 1)
    assert job.output[:2] == [str(NOBODY), "readable"]
    assert [line.rpartition(": ")[2] for line in job.output[2:]] == ["Permission denied"] * 2


def test_without_its_service_a_job_fails_rather_than_run_as_the_agent(scheduler, runner, root):
    job = scheduler.add("echo ran")
    runner(env={"GPULEDGER_KEEPER_SOCKET": str(root / "missing")})
    assert (job.ending(), job.log) == (("setup_failed", None), "")
    assert "Run the installer again" in job.exit.message
