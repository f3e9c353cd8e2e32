"""From an empty folder to the budget mail, as a person sees it."""

import math
from decimal import Decimal

import pytest
from playwright.sync_api import expect

from tests.support.browser import Visitor, dollars, wait_until_live, without_reload
from tests.support.nvml import Standin
from tests.support.server import Server, eventually


@pytest.fixture(params=["embedded", "production"])
def server(request, tmp_path, aws, mailbox):
    env = {"AWS_ENDPOINT_URL": aws.url, "EMAIL_URL": mailbox.url, "GPULEDGER_SYNC_SECONDS": "2"}
    with Server(tmp_path, request.param, env=env, empty=True) as server:
        yield server.start()


def test_a_fleet_is_watched_live_and_its_budget_mails_once_at_80_percent(
    server, browser, aws, mailbox, tmp_path
):
    gpus = Standin(tmp_path, "t4-idle")
    with Visitor(browser, server.url) as visitor:
        overview = visitor.create_admin(server.admin_link)
        steps = overview.locator(".steps h2")
        expect(steps).to_have_text(["Connect AWS", "Add a host", "Set a budget"])
        fleet = visitor.open("/fleet/")
        expect(fleet.get_by_text("No machines yet")).to_be_visible()
        messages = []
        alerts = visitor.open("about:blank")
        alerts.on(
            "websocket", lambda socket: socket.on("framereceived", lambda m: messages.append(m))
        )
        alerts.goto("/alerts/")
        wait_until_live(alerts)

        with without_reload(overview, fleet, alerts):
            connect_aws(visitor)
            trainer_id = aws.launch("p4d.24xlarge", Name="trainer", Team="Research")
            trainer = fleet.locator(".machine", has_text="trainer")
            expect(trainer).to_contain_text("Research")
            expect(trainer).to_contain_text("$21.96")
            aws.client("ec2").stop_instances(InstanceIds=[trainer_id])
            expect(trainer.locator("[data-instance-state]")).to_have_text("Stopped")

            # A dollar a second, so that the budget is crossed while we watch.
            server.start_agent(gpus, token=add_host(visitor, rate="3600"))
            reading = fleet.locator(".machine", has_text="rack-1").locator(".reading")
            expect(reading).to_have_text("0%")
            gpus.append("[gpu 0]\nutil_gpu = 87")
            expect(reading).to_have_text("87%")

            spent = overview.locator("#spent")
            before = dollars(spent)
            eventually(lambda: dollars(spent) > before + 1)

            # 80% is a few seconds away. 100% is further off than any wait in this test.
            server.spend(8000)
            so_far = Decimal(server.api.get("spend/summary/")["total_cost"])
            amount = math.ceil((so_far + 8) / Decimal("0.8"))
            set_budget(visitor, amount)
            expect(alerts.locator("tr[id^=alert-]")).to_contain_text("Sent")
            expect(overview.locator(".attention")).to_contain_text("Company is at 8")

    server.wait_for_meter(ticks=2)
    [mail] = mailbox.messages
    assert "has reached 80%" in mail["Subject"]
    assert mail.delivered_to == ["ada@example.com"]
    assert f"{server.url}/budgets/" in mail.get_body(["plain"]).get_content()
    [alert] = server.api.list("alerts/")
    assert Decimal(alert["spent"]) >= amount * Decimal("0.8")
    # Pages also poll, which would hide a silent websocket.
    assert all(topic in "".join(messages) for topic in ("instances", "gpus", "spend", "alerts"))
    assert "Traceback" not in server.log


def connect_aws(visitor):
    page = visitor.open("/")
    page.get_by_role("link", name="Connect AWS").click()
    page.get_by_label("Name").fill("production")
    page.get_by_label("Regions").fill("us-east-1")
    page.get_by_role("button", name="Connect").click()
    expect(page.locator("#accounts")).to_contain_text("Synced")
    page.close()


def add_host(visitor, rate):
    """Returns the token in the install command."""
    page = visitor.open("/")
    page.get_by_role("link", name="Add a host").click()
    page.get_by_label("Rate per GPU-hour").fill(rate)
    page.get_by_role("button", name="Show the install command").click()
    command = page.locator(".copy code").first.inner_text()
    page.close()
    return command.partition("GPULEDGER_TOKEN=")[2].split()[0]


def set_budget(visitor, amount):
    page = visitor.open("/")
    page.get_by_role("link", name="Set a budget").click()
    page.get_by_label("Name").fill("Company")
    page.locator("[name=amount]").fill(str(amount))
    page.locator("form.card button").click()
    expect(
        page.get_by_role("link", name="Company").or_(page.locator("h1", has_text="Company"))
    ).to_be_visible()
    page.close()
