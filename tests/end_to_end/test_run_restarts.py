"""A job with a real agent and server, each of which is killed under it."""

from tests.support.nvml import Standin
from tests.support.patience import PATIENCE
from tests.support.server import Server, eventually, fetch

COUNTING = """
echo "pid $$ on $CUDA_VISIBLE_DEVICES with $KEY"
for n in 1 2 3; do
    until [ -e "$GATES/$n" ]; do sleep 0.1; done
    echo "$n from $$"
done
"""


def test_a_run_carries_on_through_the_death_of_the_server_and_of_the_agent(tmp_path):
    with Server(tmp_path / "server") as server:
        api, nvml = server.start().api, Standin(tmp_path / "nvml", "t4-idle")
        api.post("teams/", name="vision")
        agent = server.start_agent(nvml, "--allow-runs")
        asked = {
            "env": {"GATES": str(tmp_path)},
            "secrets": {"KEY": "hunter22"},
            "max_hours": "0.1",
        }
        run = api.post("runs/", name="count", team="vision", command=COUNTING, gpus=1, **asked)
        route = f"runs/{run['id']}/"

        def log():
            return fetch(f"{server.url}/api/v1/{route}logs/", token=api.token)[1].decode()

        eventually(lambda: "pid " in log())
        server.web.kill()
        (tmp_path / "1").touch()
        agent.kill()
        (tmp_path / "2").touch()
        server.serve()
        server.start_agent(nvml, "--allow-runs")
        eventually(lambda: "2 from" in log())
        with api.websocket() as live:
            (tmp_path / "3").touch()
            eventually(lambda: live.recv(PATIENCE) == '{"topic": "runs"}')
        shown = eventually(lambda: (now := api.get(route))["ended_at"] and now)

        assert [attempt["outcome"] for attempt in shown["attempts"]] == ["succeeded"]
        [gpu] = api.list("gpus/")
        first, *counted = [line for line in log().splitlines() if not line.startswith("[")]
        pid = first.split()[1]
        assert first == f"pid {pid} on {gpu['uuid']} with ***"
        assert counted == [f"{n} from {pid}" for n in (1, 2, 3)]
