"""A researcher's journey in a browser, with a real server and a real agent."""

import re

from playwright.sync_api import expect

from tests.support.browser import Visitor, wait_until_live, without_reload
from tests.support.nvml import Standin
from tests.support.server import Server

SECRET = "hunter22-and-more"
SCRIPT = """
echo "<b>$(cat data/greeting.txt)</b> with $KEY, of ${#KEY} characters"
until [ -e "$GATE" ]; do sleep 0.1; done
echo "past the gate"
[ -e "$GATE.again" ] || sleep 600
"""


def test_a_folder_is_submitted_followed_cancelled_and_cloned(tmp_path, browser):
    folder, gate = tmp_path / "project", tmp_path / "gate"
    (folder / "data").mkdir(parents=True)
    (folder / "data/greeting.txt").write_text("hello")
    (folder / "job.sh").write_text(SCRIPT)
    first_line = f"<b>hello</b> with ***, of {len(SECRET)} characters"

    with Server(tmp_path / "server") as server, Visitor(browser, server.start().url) as visitor:
        page = visitor.create_admin(server.admin_link)
        server.api.post("teams/", name="vision")
        state, log = page.locator("[data-run-state]"), page.get_by_role("log")

        page.goto("/runs/")
        page.get_by_role("link", name="Submit a run").click()
        page.get_by_label("Command", exact=True).fill("sh job.sh")
        page.get_by_label("Choose a folder").set_input_files(folder)
        expect(page.get_by_label("Name")).to_have_value("project")
        page.get_by_label("Name").fill("greet")
        expect(page.get_by_label("Use project: 2 files")).to_be_checked()
        page.get_by_text("More: set-up").click()
        page.get_by_label("Environment").fill("no equals sign")
        page.get_by_label("Secrets").fill(f"KEY={SECRET}")
        page.get_by_role("button", name="Submit run").click()
        # The error must cost neither the folder nor the secret.
        expect(page.locator("#run-fields")).to_contain_text("Line 1 is not NAME=value.")
        page.get_by_label("Environment").fill(f"GATE={gate}")
        page.get_by_role("button", name="Submit run").click()

        expect(page.locator("#run-reason")).to_contain_text("--allow-runs")
        expect(state).to_have_text("Queued")
        wait_until_live(page)
        with without_reload(page):
            server.start_agent(Standin(tmp_path / "nvml", "t4-idle"), "--allow-runs")
            expect(state).to_have_text("Running")
            expect(log).to_contain_text(first_line)
            expect(page.locator(".tile")).to_have_count(1)
            gate.touch()
            expect(log).to_contain_text("past the gate")
        assert SECRET not in page.content()

        page.get_by_role("link", name="Cancel").click()
        page.get_by_label("Save a checkpoint first").uncheck()
        page.get_by_role("button", name="Cancel the run").click()
        expect(state).to_have_text("Cancelled")

        gate.with_suffix(".again").touch()
        page.get_by_role("link", name="Clone").click()
        expect(page.get_by_label("Reuse KEY")).to_be_checked()
        assert SECRET not in page.content()
        page.get_by_role("button", name="Submit run").click()
        expect(page.locator("h1")).to_have_text(re.compile(r"greet #2\s+Succeeded"))
        expect(log).to_contain_text(first_line)
        assert "Traceback" not in server.log
