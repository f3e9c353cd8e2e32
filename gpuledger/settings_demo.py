"""The demo's settings. `gpuledger demo` chooses them, once it has isolated the environment."""

from datetime import timedelta

from gpuledger.settings import *  # noqa: F403
from gpuledger.settings import GPULEDGER_HOME, GPULEDGER_MAIL_CONFIGURED

GPULEDGER_SIMULATED = True
GPULEDGER_CLOUD = "simulator.cloud.SimulatedCloud"
GPULEDGER_SYNC_INTERVAL = timedelta(seconds=10)
GPULEDGER_PROBATION = timedelta(seconds=60)
GPULEDGER_SSH_KEY = ""
GPULEDGER_RUNS_OVER_HTTP = True  # its jobs never leave this process
ROOT_URLCONF = "gpuledger.urls_demo"
# Cookies ignore the port, so the demo would otherwise log people out of a real install.
SESSION_COOKIE_NAME = "gpuledger_demo_session"

if not GPULEDGER_MAIL_CONFIGURED:
    GPULEDGER_MAIL_CONFIGURED = True
    EMAIL_BACKEND = "django.core.mail.backends.filebased.EmailBackend"
    EMAIL_FILE_PATH = GPULEDGER_HOME / "mail"
