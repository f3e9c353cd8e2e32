"""Sending requests on a schedule that does not slow down when the server does."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from benchmarks.load import hosts


class Turn(NamedTuple):
    """A host's turn to report."""

    number: int
    host: int
    times: list[int]
    interval: float


class Reply(NamedTuple):
    status: int
    """0 for none."""
    body: bytes


async def post(port: int, path: str, body: bytes, token: str = "") -> Reply:
    """On a connection of its own, as the agent does."""
    head = (
        f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nConnection: close\r\n"
        f"Authorization: Bearer {token}\r\nContent-Type: application/json\r\n"
        f"Content-Length: {len(body)}\r\n\r\n"
    )
    try:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(head.encode() + body)
        reply = await reader.read()
        writer.close()
    except OSError:
        reply = b""
    return Reply(int(reply[9:12] or 0), reply.partition(b"\r\n\r\n")[2])


class Schedule:
    """Hosts report in turn, evenly spread, and their samples follow on from those before."""

    def __init__(self, host_count: int) -> None:
        self.host_count = host_count
        self._last_ms = [0] * host_count
        self._number = 0

    def samples_a_second(self, speed: float) -> int:
        return round(self.host_count * hosts.GPUS * speed)

    async def play(
        self, send: Callable[[Turn], Awaitable[None]], seconds: float, speed: float = 1
    ) -> None:
        """`speed` is samples of each GPU a second. A report always holds ten."""
        gap = hosts.SAMPLES / speed / self.host_count
        began = time.monotonic()
        async with asyncio.TaskGroup() as sending:
            for sent in range(round(seconds / gap)):
                await asyncio.sleep(max(0, began + sent * gap - time.monotonic()))
                sending.create_task(send(self._next_turn(1 / speed)))

    def _next_turn(self, interval: float) -> Turn:
        host, now = self._number % self.host_count, round(time.time() * 1000)
        span = min(hosts.SAMPLES * interval * 1000, now - self._last_ms[host])
        times = [now - round(span * back / hosts.SAMPLES) for back in range(hosts.SAMPLES)][::-1]
        self._last_ms[host] = now
        self._number += 1
        return Turn(self._number, host, times, interval)
