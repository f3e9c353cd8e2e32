"""The express lane for agents' reports, which are nearly all of a large fleet's requests.

Reports that arrive together share one look-up of credentials and one commit. The lane only ever
answers 202. Anything else goes on to the ordinary view, which gives every refusal.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

from django.conf import settings
from django.core.exceptions import ValidationError
from django.db import close_old_connections
from django.http.request import split_domain_port, validate_host

from core.limits import declared_length
from fleet.models import Host, HostStatus
from fleet.telemetry import inbox

logger = logging.getLogger(__name__)

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Any, Any, Any], Awaitable[None]]

PATH = "/api/v1/agent/reports/"
_MOST_AT_ONCE = 500
# After a commit, the next reports are left to gather: the more there were, the longer. So a lone
# report never waits, and a busy server commits, and wakes its worker, once for many.
_GATHERING_S_FOR_EACH = 0.02
_LONGEST_GATHERING_S = 0.5
_ENOUGH_GATHERED = 64
_REPLY_HEADERS = [
    (b"content-type", b"application/json"),
    (b"cache-control", b"no-store"),
    (b"x-content-type-options", b"nosniff"),
]


class _Waiting(NamedTuple):
    credential: str
    body: bytes
    stored: asyncio.Future[bool]


class ExpressLane:
    def __init__(self, ordinary: Application) -> None:
        self._ordinary = ordinary
        self._waiting: list[_Waiting] = []
        self._storing: asyncio.Task[None] | None = None
        self._enough = asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "reports")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if not (credential := _credential(scope)):
            await self._ordinary(scope, receive, send)
        elif (body := await _body(receive)) is None:
            return
        elif await self._store(credential, body):
            await _acknowledge(send)
        else:
            await self._ordinary(scope, _replay(body, receive), send)

    async def _store(self, credential: str, body: bytes) -> bool:
        stored = asyncio.get_running_loop().create_future()
        self._waiting.append(_Waiting(credential, body, stored))
        if len(self._waiting) >= _ENOUGH_GATHERED:
            self._enough.set()
        if not self._storing or self._storing.done():
            self._storing = asyncio.create_task(self._store_while_any_wait())
        return bool(await stored)

    async def _store_while_any_wait(self) -> None:
        loop = asyncio.get_running_loop()
        while group := self._waiting[:_MOST_AT_ONCE]:
            del self._waiting[:_MOST_AT_ONCE]
            began = loop.time()
            try:
                taken = await loop.run_in_executor(self._thread, _store_group, group)
            except Exception as error:
                logger.info("Reports will be tried one by one: %r", error)
                taken = set()
            for position, waiting in enumerate(group):
                if not waiting.stored.done():
                    waiting.stored.set_result(position in taken)
            await self._gather(
                began + min(_GATHERING_S_FOR_EACH * len(group), _LONGEST_GATHERING_S)
            )

    async def _gather(self, until: float) -> None:
        if len(self._waiting) < _ENOUGH_GATHERED:
            self._enough.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(until):
                    await self._enough.wait()


def _store_group(group: Sequence[_Waiting]) -> set[int]:
    """Returns the positions of those that are now in the inbox."""
    close_old_connections()
    serving = Host.objects.exclude(status=HostStatus.RETIRED)
    host_ids = Host.ids_for([waiting.credential for waiting in group], among=serving)
    sound = {}
    for position, waiting in enumerate(group):
        if host_id := host_ids.get(waiting.credential):
            with suppress(ValidationError):
                inbox.check(waiting.body)
                sound[position] = (host_id, waiting.body)
    inbox.add(sound.values())
    return set(sound)


def _credential(scope: Message) -> str:
    """Empty unless this is a plain, small report. Its body is read before we know who sent it."""
    if scope["path"] != PATH or scope["method"] != "POST" or scope["query_string"]:
        return ""
    headers = {name: value.decode("latin-1") for name, value in scope["headers"]}
    length = declared_length(headers.get(b"content-length", ""))
    scheme, _, credential = headers.get(b"authorization", "").partition(" ")
    domain, _ = split_domain_port(headers.get(b"host", ""))
    plain = (
        length is not None
        and length <= inbox.SMALL_BODY_BYTES
        and b"transfer-encoding" not in headers
        and scheme.lower() == "bearer"
        and validate_host(domain, map(str, settings.ALLOWED_HOSTS))
    )
    return credential.strip() if plain else ""


async def _body(receive: Receive) -> bytes | None:
    """None if the sender has gone."""
    pieces = []
    while (message := await receive())["type"] == "http.request":
        pieces.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(pieces)
    return None


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def again() -> Message:
        return unread.pop() if unread else await receive()

    return again


async def _acknowledge(send: Send) -> None:
    body = b'{"server_time":%d}' % round(time.time() * 1000)
    headers = [*_REPLY_HEADERS, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 202, "headers": headers})
    await send({"type": "http.response.body", "body": body})
