"""People and hosts who keep asking through the faults, and note what they were promised."""

import http.client
import itertools
import json
import random
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.chaos.installation import TEAM
from tests.support.patience import PATIENCE
from tests.support.server import fetch

_HOSTS, _GPUS = 4, 8
_RECIPIENTS = ["ada@example.com", "grace@example.com"]
_REGION = "us-east-1"


class Load:
    def __init__(self, installation, seed):
        self._site, self._seed = installation, seed
        self._numbers = itertools.count(1)
        self._ending, self._abandoned = threading.Event(), threading.Event()
        self.run_log = installation.folder / "runs.txt"
        self.hosts = ["runner", "skewed"]
        self.entries, self.runs, self.terminated = [], [], []
        self.launches = {}
        """How many machines each asked for, by name."""

    def __enter__(self):
        api, ec2 = self._site.api, self._site.ec2
        api.post("cloud-accounts/", name="main", regions=[_REGION], mode="operate")
        image = "ami-12c6146b"
        ec2.describe_images(ImageIds=[image])  # moto is slow to load, the first time
        api.post("launch-profiles/", name="default", account="main", region=_REGION, image=image)
        # The hosts' running costs take this one past a threshold every few seconds.
        metered = {"team": TEAM, "amount": "10", "thresholds": list(range(5, 101, 5))}
        api.post("budgets/", name="Hosts", emails=_RECIPIENTS, **metered)
        chores = [(self.cross_a_budget, 10), (self.launch, 20), (self._terminate, 8)]
        chores += [(self._submit_a_run, 15), *[(self._be_a_host, 0)] * _HOSTS]
        self._threads = ThreadPoolExecutor(len(chores))
        self._chores = [
            self._threads.submit(self._repeat, chore, seconds, random.Random(f"{self._seed}/{n}"))
            for n, (chore, seconds) in enumerate(chores)
        ]
        return self

    def __exit__(self, kind, *exception):
        """Each finishes what it has begun."""
        self._ending.set()
        if kind:
            self._abandoned.set()
        self._threads.shutdown()
        if not kind:
            for chore in self._chores:
                chore.result()

    def cross_a_budget(self, chance=random):
        # Neither request may simply be repeated, so one without an answer is given up.
        name = f"budget-{next(self._numbers)}"
        terms = {"amount": "100", "thresholds": [50, 80, 100], "emails": _RECIPIENTS}
        if self._ask("budgets/", {"name": name, "purpose": name, **terms}):
            for _ in range(2):
                usage = {"gpu_type": "H100", "hours": "0.001", "purpose": name}
                dollars = chance.choice([55, 85])
                if entry := self._ask("usage/", usage | {"cost_per_hour": dollars * 1000}):
                    self.entries.append(entry["id"])

    def launch(self, chance=random):
        name, count = f"launch-{next(self._numbers)}", chance.choice([1, 2])
        asked = {"profile": "default", "instance_types": ["g4dn.xlarge"], "count": count}
        self._insist("launches/", {"name": name, "purpose": name, "request_id": name, **asked})
        self.launches[name] = count

    def _terminate(self, chance):
        listed = self._ask("instances/?state=running") or {"results": []}
        running = [row for row in listed["results"] if row["name"] in self.launches]
        if wanted := [row for row in running if row["provider_id"] not in self.terminated]:
            chosen = chance.choice(wanted)
            self._insist(f"instances/{chosen['id']}/terminate/", {})
            self.terminated.append(chosen["provider_id"])

    def _submit_a_run(self, chance):
        name = f"run-{next(self._numbers)}"
        command = f"echo {name} >> '{self.run_log}'; sleep {chance.randint(1, 5)}"
        asked = {"team": TEAM, "command": command, "gpus": 1, "max_hours": "1"}
        self._insist("runs/", {"name": name, "request_id": name, **asked})
        self.runs.append(name)

    def _be_a_host(self, chance):
        """Enrol, report as an agent does (the newest first, then the backlog), and be retired."""
        name = f"host-{next(self._numbers)}"
        enrolment = {"name": name, "install_secret": uuid.uuid4().hex}
        host = self._insist("agent/enroll/", enrolment, self._site.token)
        self.hosts.append(name)
        second, backlog = int(time.time()), []
        last = second + chance.randint(60, 180)
        while second < last and not self._ending.is_set():
            seconds = range(second + 1, second + 1 + chance.randint(1, 5))
            second = seconds[-1]
            time.sleep(max(0, second - time.time()))
            backlog.append(_report(name, seconds, chance))
            if self._ask("agent/reports/", {"reports": backlog[-1:]}, host["credential"]):
                backlog.pop()
                if backlog and self._ask(
                    "agent/reports/", {"reports": backlog}, host["credential"]
                ):
                    backlog.clear()
        if backlog:
            self._insist("agent/reports/", {"reports": backlog}, host["credential"])
        self._insist(f"hosts/{host['host_id']}/retire/", {})

    def _repeat(self, chore, seconds, chance):
        chore(chance)
        while not self._ending.wait(seconds * chance.uniform(0.5, 1.5)):
            chore(chance)

    def _insist(self, route, body, token=None):
        deadline = time.monotonic() + PATIENCE
        while (answer := self._ask(route, body, token)) is None:
            assert time.monotonic() < deadline, f"{route} never succeeded"
            assert not self._abandoned.wait(1)
        return answer

    def _ask(self, route, body=None, token=None):
        """None unless it succeeded. The front door judges the failures."""
        api = self._site.api
        with suppress(OSError, http.client.HTTPException):
            status, content = fetch(
                f"{api.url}/api/v1/{route}", token=token or api.token, body=body
            )
            if status < 300:
                return json.loads(content)
        return None


def _report(host, seconds, chance):
    def gpu(index):
        # Busy, idle, or now one and now the other.
        utilization = [(50, 100), (0, 4), (0, 9)][index % 3]
        series = {
            "utilization": [chance.randint(*utilization) for _ in seconds],
            "power_w": [chance.randint(30, 70) for _ in seconds],
        }
        return {"uuid": f"GPU-{host}-{index}", "index": index, "name": "Tesla T4", "series": series}

    return {"times": [s * 1000 for s in seconds], "gpus": [gpu(n) for n in range(_GPUS)]}
