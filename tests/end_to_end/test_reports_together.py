"""Reports that reach a real server at the same moment share a commit, and nothing else."""

import http.client
import json
import secrets
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.patience import PATIENCE
from tests.support.server import Api, Server, eventually


def report(uuid, padding=0):
    gpu = {"uuid": uuid, "index": 0, "series": {"power_w": [70]}}
    body = {"reports": [{"times": [round(time.time() * 1000)], "gpus": [gpu]}]}
    return json.dumps(body).encode() + b" " * padding


def test_each_of_many_reports_at_once_gets_its_own_answer_and_only_sound_ones_are_kept(tmp_path):
    with Server(tmp_path) as server:
        enrolling = Api(server.start().url, server.enrollment_token())
        *hosts, retired = [
            enrolling.post("agent/enroll/", name=f"n{n}", install_secret=secrets.token_hex(16))
            for n in range(4)
        ]
        server.api.post(f"hosts/{retired['host_id']}/retire/")
        good = hosts[0]["credential"]
        forged = good[:-1] + ("0" if good[-1] != "0" else "1")

        def send(credential, body, **headers):
            link = http.client.HTTPConnection("127.0.0.1", server.port, timeout=PATIENCE)
            headers["Authorization"] = f"Bearer {credential}"
            link.request("POST", "/api/v1/agent/reports/", body, headers)
            with link.getresponse() as reply:
                answer = reply.status, reply.read()
            link.close()
            return answer

        cases = [
            (202, hosts[1]["credential"], report("GPU-small"), {}),
            (202, hosts[2]["credential"], report("GPU-large", padding=200_000), {}),
            (202, good, report("GPU-beside-bad-ones"), {}),
            (400, good, b'{"reports": []}', {}),
            (400, good, report("GPU-other-name"), {"Host": "elsewhere.example"}),
            (401, forged, report("GPU-forged"), {}),
            (401, retired["credential"], report("GPU-retired"), {}),
            (401, server.api.token, report("GPU-of-a-person"), {}),
        ] * 12
        with ThreadPoolExecutor(len(cases)) as threads:
            answers = list(threads.map(lambda case: send(*case[1:3], **case[3]), cases))

        assert [status for status, _ in answers] == [case[0] for case in cases]
        assert abs(json.loads(answers[0][1])["server_time"] / 1000 - time.time()) < 90
        assert "The report cannot be read" in answers[3][1].decode()
        eventually(lambda: server.api.get("status/")["reports"]["waiting"] == 0)
        kept = {gpu["uuid"]: gpu["host_name"] for gpu in server.api.list("gpus/")}
        assert kept == {"GPU-beside-bad-ones": "n0", "GPU-small": "n1", "GPU-large": "n2"}
        for uuid in kept:
            assert len(server.api.get(f"gpus/{uuid}/samples/")["samples"]) == 1
