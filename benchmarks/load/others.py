"""The same readings, sent to VictoriaMetrics and to MLflow."""

import asyncio
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from benchmarks.load import hosts, traffic
from benchmarks.load.usage import Usage, family
from tests.support.server import Process, eventually, fetch
from tests.support.smtp import free_port

_NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}


@contextmanager
def _serving(command: list[str], folder: Path, port: int) -> Iterator[Usage]:
    env = {"PATH": f"{Path(command[0]).parent}:{os.environ['PATH']}", "HOME": str(folder)}
    env |= _NO_TELEMETRY | {"AWS_EC2_METADATA_DISABLED": "true"}
    process = Process(
        command, env | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, folder / "log"
    )

    def answers() -> bool:
        assert process.popen.poll() is None, process.log
        with suppress(OSError):
            return fetch(f"http://127.0.0.1:{port}/health")[0] == 200
        return False

    try:
        eventually(answers)
        yield Usage(lambda: family("server", process.popen.pid))
    finally:
        process.kill()


def _named(readings: hosts.Readings) -> Iterator[tuple[str, str, list[float]]]:
    for device, series in [("host", readings.host), *enumerate(readings.gpus)]:
        for metric, values in series.items():
            yield str(device), metric, values


def victoria_metrics(program: str, folder: Path, gpus: int, seconds: float) -> tuple[float, str]:
    """CPU-seconds a value through its JSON import, at the fleet's rate, for known series."""
    port, schedule = free_port(), traffic.Schedule(gpus // hosts.GPUS)
    templates = [
        "".join(
            f'{{"metric":{{"__name__":"{metric}","host":"@HOST@","device":"{device}"}},'
            f'"values":{json.dumps(values, separators=(",", ":"))},"timestamps":@TIMES@}}\n'
            for device, metric, values in _named(readings)
        ).encode()
        for readings in hosts.readings()
    ]

    async def send(turn: traffic.Turn) -> None:
        body = templates[turn.number % len(templates)].replace(b"@HOST@", b"%08x" % turn.host)
        body = body.replace(b"@TIMES@", str(turn.times).replace(" ", "").encode())
        assert (await traffic.post(port, "/api/v1/import", body)).status == 204

    def stored() -> int:
        fetch(f"http://127.0.0.1:{port}/internal/force_flush")
        lines = fetch(f"http://127.0.0.1:{port}/metrics")[1].decode().splitlines()
        return next(int(n.split()[1]) for n in lines if n.startswith("vm_rows_added_to_storage"))

    command = [program, f"-httpListenAddr=127.0.0.1:{port}", f"-storageDataPath={folder / 'data'}"]
    with _serving(command, folder, port) as usage:
        asyncio.run(schedule.play(send, 2 * hosts.SAMPLES))
        before = stored()
        with usage:
            asyncio.run(schedule.play(send, seconds))
            values = stored() - before
    return usage.cpu_seconds["server"] / values, usage.pace


def mlflow(program: str, folder: Path, seconds: float) -> tuple[float, str]:
    """CPU-seconds a value through log-batch on SQLite, as fast as it takes them."""
    port, pool = free_port(), hosts.readings()

    def call(path: str, **body: object) -> dict:
        status, content = fetch(f"http://127.0.0.1:{port}/api/2.0/mlflow/{path}", body=body)
        assert status == 200, content
        return json.loads(content)

    def log(run: str, number: int) -> None:
        now = round(time.time() * 1000)
        metrics = [
            {"key": f"{device}/{metric}", "value": value, "timestamp": now + step, "step": step}
            for device, metric, values in _named(pool[number % len(pool)])
            for step, value in enumerate(values, number * hosts.SAMPLES)
        ]
        call("runs/log-batch", run_id=run, metrics=metrics)

    command = [program, "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{folder / 'mlflow.db'}"]
    with _serving(command, folder, port) as usage:
        runs = [call("runs/create", experiment_id="0")["run"]["info"]["run_id"] for _ in range(10)]
        for run in runs:
            log(run, 0)
        batches, until = 0, time.monotonic() + seconds
        with usage:
            while time.monotonic() < until:
                batches += 1
                log(runs[batches % len(runs)], batches)
    return usage.cpu_seconds["server"] / (batches * hosts.VALUES), usage.pace
