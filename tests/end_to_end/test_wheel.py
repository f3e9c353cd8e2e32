import io
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest
from playwright.sync_api import expect

from tests.support.browser import Visitor
from tests.support.nvml import Standin
from tests.support.server import CHECKOUT, Server, eventually, fetch


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The commands of an environment that has the wheel, and borrows our dependencies."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT]
    subprocess.run(build, check=True)
    venv.create(folder / "venv", symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "install"]
    offline = ["--no-deps", "--no-index", "--disable-pip-version-check"]
    subprocess.run([*pip, *offline, *folder.glob("*.whl")], check=True)
    # Python reads no .pth file in a folder that is added this way, so the checkout stays hidden.
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "venv/bin"


@pytest.mark.parametrize("mode", ["embedded", "production"])
def test_the_installed_wheel_does_the_job_from_any_folder(installed, tmp_path, browser, mode):
    # People start it from their own projects, whose modules may be named like ours.
    for name in ("core", "fleet", "billing"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('a stranger was imported')")
    command = [installed / "gpuledger"]
    empty = mode == "embedded"  # once is enough to show that the wheel has the migrations
    with (
        Server(tmp_path, mode, env={"PYTHONPATH": ""}, command=command, empty=empty) as server,
        Visitor(browser, server.url) as visitor,
    ):
        page = visitor.create_admin(server.start().admin_link)
        token = server.enrollment_token(gpu_hourly_rate="360")
        agent = [installed / "gpuledger-agent"]
        server.start_agent(Standin(tmp_path, "t4-idle"), token=token, command=agent)
        eventually(lambda: server.api.list("gpus/"))
        expect(page.locator("#chart-cumulative .trace").first).to_be_attached()
        page.goto("/admin/")
        expect(page.locator("#site-name")).to_have_text("GPU Ledger")

        assert b"[Service]" in fetch(f"{server.url}/agent/install.sh", token=token)[1]
        download = fetch(f"{server.url}/agent/gpuledger-agent.pyz", token=token)[1]
        assert "gpuledger_agent/cli.py" in zipfile.ZipFile(io.BytesIO(download)).namelist()
        assert "Traceback" not in server.log
