import re
from contextlib import contextmanager

from django.apps import apps
from django.contrib.sessions.models import Session
from django.db import transaction

from core.models import AuditEntry

NEW_PASSWORD = "a long new passphrase"
# The least that each API route needs to create a row, given the sample data.
VALID = {
    "allocations": {"run": "eval", "team": "Research 1", "memory_mib": 1000},
    "api-tokens": {"name": "Reports"},
    "bill-exports": {"account": "Account 1", "location": "s3://bills/cur/other"},
    "budgets": {"name": "All", "amount": "100", "emails": ["ada@example.com"]},
    "closed-months": {"month": "2026-01"},
    "cloud-accounts": {"name": "Main", "regions": ["us-east-1"]},
    "discounts": {"account": "Account 1", "percent": "5"},
    "enrollment-tokens": {},
    "idle-rules": {"name": "Notebooks"},
    "invitations": {"email": "grace@example.com"},
    "launch-profiles": {"name": "Default", "account": "Account 1", "region": "us-east-1"},
    "launches": {
        "name": "New",
        "profile": "Profile 1",
        "team": "Research 1",
        "instance_types": ["g5.xlarge"],
    },
    "opening-balances": {"month": "2026-10", "amount": "5"},
    "pools": {"name": "Lab", "kind": "hosts"},
    "quotas": {"team": "Research 1", "gpus": 8},
    "rates": {"instance_type": "g5.xlarge", "hourly_rate": "1"},
    "runs": {"name": "New", "team": "Research 1", "command": "python train.py", "gpus": 1},
    "teams": {"name": "Speech"},
    "usage": {"gpu_type": "A100", "hours": "2", "cost_per_hour": "40", "purpose": "training"},
    "webhooks": {"name": "#gpus", "url": "http://127.0.0.1:9/hook"},
}


@contextmanager
def undone():
    """Roll back whatever the block writes."""
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def everything_stored():
    """Every row of every table as text, with the sessions unpacked."""
    rows = [list(model._base_manager.values_list()) for model in apps.get_models()]
    return repr([rows, [session.get_decoded() for session in Session.objects.all()]])


def secret_part(token_or_link):
    return re.split(r"[/_-]", token_or_link.rstrip("/"))[-1]


def link_in(message):
    return re.search(r"http://\S+", message.get_body("plain").get_content())[0]


def last_audited():
    entry = AuditEntry.objects.latest("id")
    return entry.actor, entry.action, entry.target_type


def join(client, link, username="grace", **fields):
    passwords = {"password1": NEW_PASSWORD, "password2": NEW_PASSWORD}
    return client.post(link, {"username": username} | passwords | fields)


def logged_in(client):
    return client.get("/settings/profile/").status_code == 200
