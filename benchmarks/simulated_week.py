"""Play a 200-GPU company's week through the real scheduler and autoscaler, on a simulated cloud.

    python benchmarks/simulated_week.py autoscaled
    python benchmarks/simulated_week.py fixed

It fails if a GPU is booked twice, a quota is passed, or a run or a machine is lost.
"""

import argparse
import gc
import os
import statistics
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import django
import time_machine

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "agent")]


def set_up(home: str) -> None:
    for name in ("DATABASE_URL", "REDIS_URL", "EMAIL_URL"):
        os.environ.pop(name, None)
    os.environ.update(GPULEDGER_HOME=home, DJANGO_SETTINGS_MODULE="gpuledger.settings_demo")
    django.setup()
    from django.conf import settings
    from django.core.management import call_command

    settings.GPULEDGER_MAIL_CONFIGURED = False
    settings.GPULEDGER_SYNC_INTERVAL = timedelta(minutes=30)
    call_command("migrate", verbosity=0)
    gc.freeze()


def play(fleet: str, seed: int, days: int) -> None:
    from simulator.week import audit
    from simulator.week.play import Week

    with time_machine.travel(0, tick=False) as clock:
        week = Week(fleet, clock.move_to, seed=seed, seconds=days * 86400)
        week.play()
        mishaps = dict(week.machines.mishaps)
        week.wind_down()
        found = audit.figures(week.start, week.end)
    print(f"The {fleet} fleet, seed {seed}, {days} days")
    print(f"  cost ${found.cost:,.0f}, or ${found.at_list_prices:,.0f} at on-demand prices")
    print(f"  GPU-hours paid {found.paid_gpu_hours:,.0f}, held {found.held_gpu_hours:,.0f}")
    for kind, waits in sorted(found.waits.items()):
        high = statistics.quantiles(waits, n=20, method="inclusive")[-1]
        middle = f"median {statistics.median(waits):.1f}, mean {statistics.fmean(waits):.1f}"
        print(f"  minutes to start, {kind} ({len(waits)} runs): {middle}, 95th {high:.1f}")
    print(f"  minutes in which serving was short of replicas: {week.minutes_short}")
    print(f"  runs {dict(found.ended)}\n  attempts {dict(found.attempts)}\n  machines {mishaps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("fleet", choices=["autoscaled", "fixed"])
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--days", type=int, default=7)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        set_up(home)
        play(args.fleet, args.seed, args.days)


if __name__ == "__main__":
    main()
