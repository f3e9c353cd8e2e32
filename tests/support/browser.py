"""The system's Chromium, with pages that fail the test when they misbehave."""

import os
import re
import shutil
from contextlib import contextmanager
from decimal import Decimal
from urllib.parse import urlsplit

from playwright.sync_api import expect, sync_playwright

from tests.support.needs import need
from tests.support.patience import PATIENCE
from tests.support.server import PASSWORD

expect.set_options(timeout=PATIENCE * 1000)

_REPORT_VIOLATIONS = """
document.addEventListener("securitypolicyviolation", (event) =>
  console.error(`CSP: ${event.violatedDirective} blocked ${event.blockedURI}`));
"""


@contextmanager
def chromium():
    """Playwright runs an event loop in this thread, so Django's ORM cannot be used meanwhile."""
    # The headless shell has the same engine, and spends nothing on windows that nobody sees.
    preferred = os.environ.get("CHROMIUM", "chromium-headless-shell")
    names = [preferred, "chromium", "chromium-browser", "google-chrome"]
    path = need(next(filter(None, map(shutil.which, names)), None), "Chromium")
    flags = ["--disable-gpu", "--disable-quic", "--no-proxy-server"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        try:
            yield browser
        finally:
            browser.close()


class Visitor:
    """A browser profile at one server. Each of its pages is watched.

    Leaving the block fails on a console error, an uncaught exception, a CSP violation or a request
    to another origin. `expected` holds patterns for the errors that a test causes on purpose.
    """

    def __init__(self, browser, url, **options):
        self.expected, self._faults, self._host = [], [], urlsplit(url).netloc
        self._context = browser.new_context(base_url=url, **options)
        self._context.set_default_timeout(PATIENCE * 1000)
        self._context.add_init_script(_REPORT_VIOLATIONS)
        self._context.on("console", self._on_console)
        self._context.on("weberror", lambda failure: self._faults.append(str(failure.error)))
        self._context.on("request", self._check_origin)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        self._context.close()
        faults = [f for f in self._faults if not any(re.search(e, f) for e in self.expected)]
        assert failure or not faults, faults

    def open(self, address):
        page = self._context.new_page()
        page.on("websocket", self._check_origin)
        page.goto(address)
        return page

    def create_admin(self, link):
        """Follow the one-time link, and return the page that it leads to."""
        page = self.open(link)
        page.get_by_label("Username").fill("ada")
        page.get_by_label("Email").fill("ada@example.com")
        page.get_by_label("Password", exact=True).fill(PASSWORD)
        page.get_by_label("Password again").fill(PASSWORD)
        page.get_by_role("button", name="Create account").click()
        wait_until_live(page)
        return page

    def session(self):
        """Give this to another Visitor as `storage_state`, and it is logged in."""
        return self._context.storage_state()

    def _on_console(self, message):
        if message.type == "error":
            self._faults.append(f"{message.text} ({message.location['url']})")

    def _check_origin(self, request):
        url = urlsplit(request.url)
        if url.scheme not in ("data", "blob") and url.netloc != self._host:
            self._faults.append(f"A request went to {request.url}")


def wait_until_live(page):
    expect(page.locator("#connection")).to_have_attribute("data-state", "live")


@contextmanager
def without_reload(*pages):
    for page in pages:
        page.evaluate("window.neverReloaded = true")
    yield
    for page in pages:
        assert page.evaluate("window.neverReloaded"), f"{page.url} was loaded again"


def dollars(locator):
    return Decimal(re.sub(r"[^\d.]", "", locator.inner_text()))
