"""Launching, interruptions and GPU faults, in a browser, with moto and real agents."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect

from tests.end_to_end.operated import STATE_CHANGE, OperatedAccount, event, warning
from tests.support.browser import Visitor, wait_until_live, without_reload
from tests.support.nvml import Standin
from tests.support.server import Server, eventually
from tests.support.smtp import SmtpServer


@pytest.fixture(scope="module")
def mailbox():
    with SmtpServer() as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory, moto_process, mailbox):
    moto_process.reset()
    env = {"AWS_ENDPOINT_URL": moto_process.url, "EMAIL_URL": mailbox.url}
    env["GPULEDGER_PROBATION_SECONDS"] = "12"
    with Server(tmp_path_factory.mktemp("server"), env=env) as server:
        yield server.start()


@pytest.fixture(scope="module")
def account(server, moto_process):
    return OperatedAccount(server, moto_process)


@pytest.fixture(scope="module")
def session(server, browser):
    with Visitor(browser, server.url) as visitor:
        visitor.create_admin(server.admin_link)
        return visitor.session()


@pytest.fixture
def visitor(server, browser, session):
    with Visitor(browser, server.url, storage_state=session) as visitor:
        yield visitor


def banner_about(page, instance):
    return page.locator("#interruptions .notice", has_text=f"reclaiming {instance['name']}")


def seconds_left(banner):
    timer = banner.get_by_role("timer")
    expect(timer).to_have_text(re.compile(r"^\d+:\d\d$"))
    minutes, seconds = timer.inner_text().split(":")
    return int(minutes) * 60 + int(seconds)


def expect_countdown(page, instance):
    banner = banner_about(page, instance)
    expect(banner).to_be_visible()
    at_first = seconds_left(banner)
    assert at_first <= 120
    eventually(lambda: seconds_left(banner) < at_first)


def interruptions_of(account, instance):
    return [row for row in account.api.list("interruptions/") if row["instance"] == instance["id"]]


def test_a_repeated_and_reordered_queue_event_starts_one_countdown(account, visitor):
    instance, now = account.launch_spot("queued"), datetime.now(UTC).replace(microsecond=0)
    page = visitor.open("/budgets/")
    wait_until_live(page)
    expect(banner_about(page, instance)).to_have_count(0)

    with without_reload(page):
        warned = warning(instance, now)
        started = event(STATE_CHANGE, instance, now - timedelta(seconds=30), state="pending")
        account.send(warned, started, warned)
        expect_countdown(page, instance)

    eventually(account.queue_is_empty)
    [row] = interruptions_of(account, instance)
    assert (row["kind"], row["sources"]) == ("interruption", ["event"])
    assert datetime.fromisoformat(row["deadline"]) == now + timedelta(minutes=2)
    assert account.api.get(f"instances/{instance['id']}/")["state"] == "running"


def test_instance_metadata_starts_a_countdown_and_the_queue_adds_no_second(account, visitor):
    instance = account.launch_spot("watched")
    page = visitor.open("/")
    wait_until_live(page)
    with account.booted(instance) as metadata, without_reload(page):
        expect(banner_about(page, instance)).to_have_count(0)
        deadline = datetime.now(UTC).replace(microsecond=0) + timedelta(minutes=2)
        metadata.interrupt(deadline)
        expect_countdown(page, instance)

        account.send(warning(instance))
        eventually(account.queue_is_empty)
        [row] = interruptions_of(account, instance)
        assert row["sources"] == ["agent", "event"]
        assert datetime.fromisoformat(row["deadline"]) == deadline
        expect(banner_about(page, instance)).to_have_count(1)


def test_a_countdown_follows_the_deadline_that_the_agent_corrects(account, visitor):
    instance = account.launch_spot("corrected")
    page = visitor.open("/")
    with account.booted(instance) as metadata, without_reload(page):
        account.send(warning(instance))
        expect_countdown(page, instance)
        metadata.interrupt(datetime.now(UTC) + timedelta(minutes=10))
        eventually(lambda: seconds_left(banner_about(page, instance)) > 120)


def test_a_quote_leads_to_a_machine_whose_agent_attaches_and_that_the_page_controls(
    account, visitor
):
    page = visitor.open("/launch/?for=g4dn.xlarge&market=on_demand")
    page.get_by_role("row", name="g4dn.xlarge").get_by_role("link", name="Launch").click()
    page.get_by_label("Name", exact=True).fill("notebook")
    page.get_by_role("button", name="Review").click()
    # $0.526 for the instance, and $0.022 for its 200 GiB disk.
    expect(page.locator(".stat", has_text="Cost per hour")).to_contain_text(re.compile(r"0\.5[45]"))
    assert account.api.list("launches/?state=launching") == account.at_aws("notebook") == []

    page.get_by_role("button", name="Launch 1 instance").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("Launched")
    instance = account.running("notebook")
    page.locator("#launch").get_by_role("link", name="notebook").click()
    with account.booted(instance):
        [host] = account.api.list("hosts/?name=notebook")
        assert (host["status"], host["instance"]) == ("attached", instance["id"])
        expect(page.locator("#instance")).to_contain_text("27 W")

    was = "running"
    for verb, state in [("Stop", "stopped"), ("Start", "running"), ("Terminate", "terminated")]:
        page.get_by_role("link", name=verb, exact=True).click()
        expect(page.get_by_role("heading", level=1)).to_have_text(f"{verb} notebook?")
        assert [machine["State"]["Name"] for machine in account.at_aws("notebook")] == [was]
        page.get_by_role("button", name=verb).click()
        expect(page.locator("h1 [data-instance-state]")).to_have_text(state.capitalize())
        assert [machine["State"]["Name"] for machine in account.at_aws("notebook")] == [state]
        was = state


def test_the_api_stops_starts_and_terminates_an_instance(account):
    account.api.post("launches/", name="batch", profile="default", instance_types=["g4dn.xlarge"])
    route = f"instances/{account.running('batch')['id']}/"
    for verb, state in [("stop", "stopped"), ("start", "running"), ("terminate", "terminated")]:
        account.api.post(f"{route}{verb}/")
        eventually(lambda: account.api.get(route)["pending_action"] is None)
        assert account.api.get(route)["state"] == state
        assert [machine["State"]["Name"] for machine in account.at_aws("batch")] == [state]


def test_the_api_waits_for_a_commands_end_when_asked_to(account):
    instance = account.launch_spot("commanded")
    ran = account.api.post("commands/", instance=instance["id"], command="true", wait=60)
    assert (ran["status"], ran["transport"], ran["exit_code"]) == ("succeeded", "ssm", 0)


def test_a_hardware_xid_fails_a_gpu_mails_once_and_the_gpu_recovers(
    server, visitor, mailbox, tmp_path
):
    nvml = Standin(tmp_path, "t4-idle")
    server.start_agent(nvml, name="faulty")
    page = visitor.open("/fleet/")
    page.locator(".machine", has_text="faulty").locator("a[href*='/gpus/']").click()
    wait_until_live(page)
    badge = page.locator("h1 .badge")
    expect(badge).to_have_text("Idle")

    with without_reload(page):
        nvml.append("[gpu 0]\nxid = 79")
        eventually(lambda: server.api.list("gpus/?state=failed"))
        expect(page.locator("#gpu")).to_contain_text("XID 79")
        expect(page.locator("#gpu")).to_contain_text("It passed probation.")
        expect(badge).to_have_text("Idle")
    expect(page.locator("#gpu")).to_contain_text("The fault has cleared.")

    def mailed():
        return [m for m in mailbox.messages if "faulty" in m.get_body("plain").get_content()]

    [message] = eventually(mailed)
    assert message.delivered_to == ["ada@example.com"]
    assert "XID 79" in message.get_body("plain").get_content()
