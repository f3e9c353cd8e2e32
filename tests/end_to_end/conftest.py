import pytest

from tests.end_to_end.example import repository, uninterrupted  # noqa: F401
from tests.support.browser import chromium
from tests.support.smtp import SmtpServer


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def aws(moto_process):
    moto_process.reset()
    return moto_process


@pytest.fixture
def mailbox():
    with SmtpServer() as server:
        yield server
