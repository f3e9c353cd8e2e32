"""Production mode: a Celery worker process for each queue, stopped and started together."""

import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from django.db import connections

from gpuledger.celery import WAITING_QUEUES

# Threads suit the queues that wait on the network. The others are scaled by adding processes.
_THREADS = dict.fromkeys(WAITING_QUEUES, 8) | {"mail": 2}


def run(queues: Sequence[str]) -> None:
    connections.close_all()
    if len(queues) == 1:
        os.execve(sys.executable, _command(queues[0]), _environment())
    children = [subprocess.Popen(_command(queue), env=_environment()) for queue in queues]
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's & would have it ignored
    try:
        os.wait()
        sys.exit("A worker ended, so the others are stopping too.")
    except KeyboardInterrupt:
        return
    finally:
        for child in children:
            child.terminate()
        for child in children:
            child.wait()


def _command(queue: str) -> list[str]:
    threads = _THREADS.get(queue)
    return [
        # -P keeps the current folder's modules from hiding ours.
        *(sys.executable, "-P", "-m", "celery", "--quiet", "--app", "gpuledger", "worker"),
        *("--queues", queue, "--hostname", f"{queue}@%h", "--concurrency", str(threads or 1)),
        *("--pool", "threads" if threads else "solo"),
        *("--without-gossip", "--without-mingle", "--without-heartbeat"),
    ]


def _environment() -> dict[str, str]:
    # manage.py runs from a checkout that need not be installed.
    # Django's checks have just passed here, and would cost each worker a second again.
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CELERY_SKIP_CHECKS": "1"}
