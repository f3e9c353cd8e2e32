"""One trial: an installation under load, rounds of faults, and then the audits."""

import json
import random
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from tests.chaos import faults
from tests.chaos.load import Load
from tests.support.patience import PATIENCE
from tests.support.server import Api, eventually

# The longest lease, and time to do its work.
_SETTLING_S = 240


@dataclass
class Result:
    kills: Counter
    figures: dict
    violations: list


def run(installation, rounds, *, patient=True, tell=print):
    """Each of `rounds` names faults that strike together.

    If `patient`, what the last faults left leased waits out its real time.
    """
    chance, began = random.Random(installation.seed), time.time()

    def tell_when(news):
        tell(f"{time.time() - began:4.0f} s  {news}")

    with installation as site:
        site.recover()
        eventually(lambda: all("Enrolled" in agent.process.log for agent in site.agents))
        with Load(site, site.seed) as load, _hurrying(site):
            striker = faults.Faults(site, load, chance)
            for names in rounds:
                tell_when(", ".join(names).replace("_", " "))
                _play(names, site, striker, chance)
        tell_when("no more faults")
        with ExitStack() as stack:
            if not patient:
                stack.enter_context(_hurrying(site))
            deaf = _live_updates(site)
            _stop_agents(site)
            evidence, violations = _audit(site, load, began, tell_when)
        violations += deaf + misconduct(site)
        return Result(_kills(site), _figures(site, evidence), violations)


def _play(names, site, striker, chance):
    with ExitStack() as outside:
        with ExitStack() as inside:
            for name in names:
                stack = outside if name in faults.OUTSIDE else inside
                stack.enter_context(getattr(striker, name)())
                time.sleep(chance.uniform(0, 1))
            time.sleep(chance.uniform(1, 3))
        site.recover()
    time.sleep(chance.uniform(1, 3))


@contextmanager
def _hurrying(site):
    done = threading.Event()

    def hurry():
        while not done.wait(3):
            site.hurry_leases()

    thread = threading.Thread(target=hurry)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _kills(site):
    kills = Counter()
    for service in site.services:
        kills[service.name.split()[0]] += service.kills
    return +kills


def _live_updates(site):
    for port, web in site.webs.items():
        with Api(f"http://127.0.0.1:{port}", site.api.token).websocket() as messages:
            deadline = time.monotonic() + PATIENCE
            while "gpus" not in messages.recv(PATIENCE):
                if time.monotonic() > deadline:
                    return [f"{web.name} no longer tells browsers of new samples"]
    return []


def _stop_agents(site):
    """Once their runs have ended and their backlogs are delivered."""
    with suppress(AssertionError):  # the audit will name the run
        eventually(lambda: all(run["ended_at"] for run in site.api.list("runs/")))
    backlog = set(site.folder.glob("agent-*/spool/*.gz"))
    eventually(lambda: not any(report.exists() for report in backlog))
    for agent in site.agents:
        agent.process.stop()


def _audit(site, load, began, tell):
    """Audit until nothing is wrong, since work may be under way, or until it is too late."""
    deadline, awaited = time.monotonic() + _SETTLING_S, None
    # Django can be set up for only one installation, so each has an auditor of its own.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-m", "tests.chaos.auditor"]
    with subprocess.Popen(command, env=site.server.env, cwd=site.folder, **pipes) as auditor:
        while True:
            evidence = _evidence(site, load, began) | {"last_chance": time.monotonic() > deadline}
            print(json.dumps(evidence), file=auditor.stdin, flush=True)
            violations = json.loads(auditor.stdout.readline())
            if not violations or evidence["last_chance"]:
                return evidence, violations
            if violations != awaited:
                tell(f"waiting, because {violations[0]}")
            awaited = violations
            time.sleep(3)


def _evidence(site, load, began):
    reservations = site.ec2.describe_instances()["Reservations"]
    return {
        "began_ms": round(began * 1000),
        "reports": list(site.door.offered),
        "hosts": load.hosts,
        "entries": load.entries,
        "mail": mail_seen(site.mail),
        "launches": load.launches,
        "terminated": load.terminated,
        "at_aws": [
            {
                "id": machine["InstanceId"],
                "state": machine["State"]["Name"],
                "name": next(tag["Value"] for tag in machine["Tags"] if tag["Key"] == "Name"),
            }
            for group in reservations
            for machine in group["Instances"]
        ],
        "runs": load.runs,
        "runs_begun": load.run_log.read_text().split() if load.run_log.exists() else [],
    }


def mail_seen(server):
    return [
        {"id": str(mail["Message-ID"]), "subject": str(mail["Subject"]), "to": mail.delivered_to}
        for mail in list(server.messages)
    ]


def _figures(site, evidence):
    samples = {
        (gpu["uuid"], time_ms)
        for report in evidence["reports"]
        if report["acknowledged"]
        for gpu in report["gpus"]
        for time_ms in report["times"]
    }
    mails = {mail["id"] for mail in evidence["mail"]}
    return {
        "samples acknowledged": len(samples),
        "alerts": site.api.get("alerts/")["count"],
        "mails": len(mails),
        "mails repeated with the same id": len(evidence["mail"]) - len(mails),
        "instances launched": len(evidence["at_aws"]),
        "terminated": len(evidence["terminated"]),
        "runs": len(evidence["runs"]),
        "replies of 503": site.door.statuses[503],
        "AWS calls throttled": site.aws.throttled,
        "hung": site.aws.hung,
    }


def misconduct(site):
    """A fault elsewhere is no reason to crash, to log a traceback or to answer 500."""
    found = [f"{reply} ({n} times)" for reply, n in Counter(site.door.bad_replies).items()]
    for service in site.product:
        if service.crashes:
            found.append(f"{service.name} ended by itself {service.crashes} times")
        log = "".join(life.log for life in service.lives)
        errors = re.findall(r"^Traceback .*\n(?:[ \t].*\n)*(.{0,150})", log, re.MULTILINE)
        found += [f"{service.name} logged a traceback: {error}" for error in sorted(set(errors))]
    return found
