"""Which server to call and with what token, from the flags and the environment."""

from __future__ import annotations

import os
from argparse import Namespace

from gpuledger_agent.client.api import Api
from gpuledger_agent.client.terminal import say
from gpuledger_agent.errors import Final
from gpuledger_agent.transport import base_url, is_header_safe, is_in_clear

_WHERE_FROM = 'Make one under Settings, "You and your tokens", and set GPULEDGER_API_TOKEN to it.'
_OTHER_TOKENS = {"gle_": "an agent's enrolment token", "glh_": "an agent's credential"}


def connect(args: Namespace) -> Api:
    url, token = _url(args.server), _token(args.token)
    if is_in_clear(url):
        if getattr(args, "secret", None) and not args.allow_secrets_over_http:
            raise Final(
                "--secret needs an https:// server, or anyone on the network could read it. "
                "On a network that you trust, add --allow-secrets-over-http."
            )
        say("Warning: this address is not HTTPS, so the token crosses the network in clear.")
    return Api(url, token)


def _url(flag: str | None) -> str:
    source, text = _first("--server", flag, "GPULEDGER_URL")
    if not text:
        raise Final("Give the server's address with --server, or set GPULEDGER_URL.")
    try:
        return base_url(text)
    except ValueError as error:
        raise Final(f"{source} {error}.") from None


def _token(flag: str | None) -> str:
    source, token = _first("--token", flag, "GPULEDGER_API_TOKEN", "GPULEDGER_TOKEN")
    if not token:
        raise Final(f"This needs an API token. {_WHERE_FROM}")
    # On a GPU host, GPULEDGER_TOKEN is the agent's.
    if other := _OTHER_TOKENS.get(token[:4]):
        raise Final(f"{source} holds {other}, not an API token. {_WHERE_FROM}")
    if not is_header_safe(token):
        raise Final(f"{source} has spaces or unusual characters in it. Copy the token again.")
    return token


def _first(flag: str, value: str | None, *variables: str) -> tuple[str, str]:
    """The first value that is given, and the name that it was given under."""
    given = [(flag, value or ""), *((name, os.environ.get(name, "")) for name in variables)]
    return next(((name, text.strip()) for name, text in given if text.strip()), ("", ""))
