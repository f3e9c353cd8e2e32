"""Kill and starve a real installation under load, and check that nothing was lost or doubled."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from tests.chaos import faults, trial
from tests.chaos.installation import Installation
from tests.support.moto_server import MotoServer

_MODES = ("production", "embedded")
_VIOLATIONS_SHOWN = 30
tell = partial(print, flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="decides the faults and their order")
    parser.add_argument("--kills", type=int, default=50, help="at least, in production mode")
    parser.add_argument("--mode", choices=_MODES, help="default: one and then the other")
    asked = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it ends what it started
    folder = Path(tempfile.mkdtemp(prefix="gpuledger-chaos-"))
    tell(f"Logs are in {folder}, which is removed if all is well.")
    with MotoServer() as moto:
        passed = [_try(mode, asked, folder, moto) for mode in _MODES if asked.mode in (mode, None)]
    if not all(passed):
        sys.exit(1)
    shutil.rmtree(folder)


def _try(mode, asked, folder, moto):
    tell(f"\n{mode.capitalize()} mode, seed {asked.seed}")
    rounds = faults.plan(asked.kills, asked.seed) if mode == "production" else faults.EMBEDDED_PLAN
    began = time.monotonic()
    result = trial.run(Installation(folder / mode, mode, moto, seed=asked.seed), rounds, tell=tell)
    tell(f"{result.kills.total()} kills: {_listed(result.kills)}")
    tell(_listed(result.figures))
    for violation in result.violations[:_VIOLATIONS_SHOWN]:
        tell(f"VIOLATION: {violation}")
    tell(f"{len(result.violations) or 'No'} violations, in {time.monotonic() - began:.0f} s")
    return not result.violations


def _listed(counts):
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())


if __name__ == "__main__":
    main()
