"""A finance lead's month end in a browser: from an uploaded bill to a downloaded statement."""

import csv
import gzip
from datetime import UTC, datetime
from decimal import Decimal

from playwright.sync_api import expect

from core.periods import month_of, previous_month
from tests.billing.sample_bills import cur, row
from tests.support.browser import Visitor
from tests.support.server import Server, eventually

MONTH = previous_month(month_of(datetime.now(UTC)))


def part(name, *rows):
    text = cur(*rows).replace(b"2026-11-", f"{MONTH:%Y-%m-}".encode())
    return {"name": name, "mimeType": "application/gzip", "buffer": gzip.compress(text)}


def test_a_bill_is_uploaded_reconciled_assigned_and_charged_back(tmp_path, browser):
    tagged = [row(day, "100.005", resource="i-1", team="=Vision") for day in (1, 2, 3)]
    others = [row(2, 50, "Host:ml.g5.xlarge"), row(2, 7, "Requests"), row(1, 20, "", kind="Tax")]

    with Server(tmp_path) as server, Visitor(browser, server.start().url) as visitor:
        page = visitor.create_admin(server.admin_link)
        server.api.post("teams/", name="Speech")

        page.goto("/spend/bills/")
        page.get_by_role("link", name="Upload a bill").click()
        page.get_by_label("Files").set_input_files(part("cur.csv.gz", row(1, "a lot")))
        page.get_by_role("button", name="Import").click()
        expect(page.locator("#bill")).to_contain_text("row 2")
        page.get_by_role("link", name="Upload again").click()
        parts = [part("cur-00001.csv.gz", *tagged), part("cur-00002.csv.gz", *others)]
        page.get_by_label("Files").set_input_files(parts)
        page.get_by_role("button", name="Import").click()

        page.get_by_role("link", name="Reconcile").click()
        totals = page.locator("#bridge .total .number")
        expect(totals).to_have_text(["$0.00", "$350.02", "$377.02"])

        page.goto(f"/spend/unassigned/?month={MONTH:%Y-%m}")
        page.get_by_label("Assign ml.g5.xlarge").check()
        page.get_by_label("Team", exact=True).select_option(label="Speech")
        page.get_by_role("button", name="Preview").click()
        page.get_by_role("button", name="Assign").click()
        summary = f"spend/summary/?month={MONTH:%Y-%m}"
        eventually(lambda: "Speech" in server.api.get(summary)["by_team"])

        page.goto(f"/spend/statements/?month={MONTH:%Y-%m}")
        page.get_by_role("link", name="Close").click()
        page.get_by_role("button", name="Close").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="CSV").last.click()

        with download.value.path().open(encoding="utf-8-sig", newline="") as file:
            lines = list(csv.DictReader(file))
        assert {line["Team"]: Decimal(line["Amount (USD)"]) for line in lines} == {
            "'=Vision": Decimal("300.02"),
            "Speech": 50,
        }
        assert "Traceback" not in server.log
