"""A run's secrets: encrypted under a key of their own, and masked wherever text comes back."""

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings
from django.core.exceptions import ValidationError

from training.models import Run
from training.models.runs import validate_variables

MASK = "***"
# Masking a shorter one would garble every log, and so give it away.
SHORTEST = 4


class UnreadableError(Exception):
    def __init__(self) -> None:
        super().__init__(
            "Its secrets cannot be read, because the server's key for them has changed. Restore "
            "GPULEDGER_RUN_SECRETS_KEY, or give the secrets again."
        )


def check(run: Run, secrets: Mapping[str, str]) -> None:
    try:
        validate_variables(secrets)
    except ValidationError as error:
        raise ValidationError({"secrets": error.messages}) from None
    in_the_clear = [run.command, run.setup, run.git_url, *run.env.values()]
    for name, value in secrets.items():
        if len(value.strip()) < SHORTEST:
            problem = f"{name} is too short to mask. Give at least {SHORTEST} characters."
        elif name in run.env:
            problem = f"{name} is in the environment too. Keep one of them."
        elif any(value in text for text in in_the_clear):
            problem = f"The value of {name} is also in a field that is not secret. Use ${name}."
        else:
            continue
        raise ValidationError({"secrets": problem})


def seal(run: Run, secrets: Mapping[str, str]) -> None:
    run.secret_names = sorted(secrets)
    plain = json.dumps(dict(secrets)).encode()
    run.sealed_secrets = _cipher().encrypt(plain).decode() if secrets else ""


def unseal(run: Run) -> dict[str, str]:
    try:
        return json.loads(_cipher().decrypt(run.sealed_secrets)) if run.sealed_secrets else {}
    except InvalidToken:
        raise UnreadableError from None


def values_of(run: Run) -> list[str]:
    try:
        return list(unseal(run).values())
    except UnreadableError:
        return []  # the agent has masked them too


def mask(text: str, values: Iterable[str]) -> str:
    # Longest first, or a secret that holds another would be only partly hidden.
    for value in sorted(values, key=len, reverse=True):
        text = text.replace(value, MASK)
    return text


def _cipher() -> Fernet:
    key = hashlib.sha256(settings.GPULEDGER_RUN_SECRETS_KEY.encode()).digest()
    return Fernet(base64.urlsafe_b64encode(key))
