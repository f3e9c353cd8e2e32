"""The HTTP side: it queues questions for the serving loop, and waits for their answers."""

from __future__ import annotations

import contextlib
import json
import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from reader import Answer, Question

log = logging.getLogger("serve")

MAX_BODY_BYTES = 64 * 1024
METRICS = """\
# HELP prediction_queue_depth Requests that were accepted and are not yet answered.
# TYPE prediction_queue_depth gauge
prediction_queue_depth {}
"""

Request = tuple[Question, Future[list[Answer]]]


class Backlog:
    def __init__(self, limit: int) -> None:
        self.is_open = True
        self._limit = limit
        self._waiting: queue.SimpleQueue[Request] = queue.SimpleQueue()
        self._unanswered: set[Future[list[Answer]]] = set()
        self._lock = threading.Lock()

    def depth(self) -> int:
        return len(self._unanswered)

    def add(self, question: Question) -> Future[list[Answer]] | None:
        """None if it is full or closed."""
        with self._lock:
            if not self.is_open or self.depth() >= self._limit:
                return None
            reply: Future[list[Answer]] = Future()
            self._unanswered.add(reply)
            self._waiting.put((question, reply))
        return reply

    def take(self, most: int, *, gather_seconds: float) -> list[Request]:
        """Waits briefly for one request, and then `gather_seconds` for more."""
        taken = []
        with contextlib.suppress(queue.Empty):
            taken.append(self._waiting.get(timeout=0.2))
            until = time.monotonic() + gather_seconds
            while len(taken) < most:
                taken.append(self._waiting.get(timeout=max(until - time.monotonic(), 0)))
        return taken

    def answer(self, reply: Future[list[Answer]], answers: list[Answer]) -> None:
        self._unanswered.discard(reply)
        reply.set_result(answers)

    def close(self) -> None:
        with self._lock:
            self.is_open = False

    def abandon(self) -> None:
        """For when the loop has ended, so that no caller waits for ever."""
        self.close()
        for reply in list(self._unanswered):
            self.answer(reply, [])


class Server(ThreadingHTTPServer):
    daemon_threads = False  # so that closing waits until every reply is written
    request_queue_size = 1024

    def __init__(
        self, host: str, port: int, backlog: Backlog, must_stop: Callable[[], bool]
    ) -> None:
        super().__init__((host, port), Handler)
        self.backlog, self._must_stop = backlog, must_stop

    def service_actions(self) -> None:
        """Called twice a second, however long the serving loop takes over a batch."""
        if self.backlog.is_open and self._must_stop():
            self.backlog.close()
            log.info("Stopping, with %d requests left to answer", self.backlog.depth())


class Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 10  # a silent client must not hold up the exit

    def do_GET(self) -> None:
        if self.path == "/metrics":
            text = METRICS.format(self.server.backlog.depth())
            self._send(HTTPStatus.OK, text, "text/plain; version=0.0.4")
        elif self.path == "/healthz":
            is_open = self.server.backlog.is_open
            self._json(HTTPStatus.OK if is_open else HTTPStatus.SERVICE_UNAVAILABLE, ready=is_open)
        else:
            self._json(HTTPStatus.NOT_FOUND, error="GET /metrics or /healthz, or POST /answer")

    def do_POST(self) -> None:
        if self.path != "/answer":
            self._json(HTTPStatus.NOT_FOUND, error="Questions go to /answer")
            return
        try:
            reply = self.server.backlog.add(self._question())
        except ValueError as error:
            self._json(HTTPStatus.BAD_REQUEST, error=str(error))
            return
        if reply is None:
            self._json(HTTPStatus.SERVICE_UNAVAILABLE, error="The server is full, or is stopping")
        elif answers := reply.result():
            self._json(HTTPStatus.OK, **asdict(answers[0]), others=list(map(asdict, answers[1:])))
        else:
            self._json(HTTPStatus.INTERNAL_SERVER_ERROR, error="No expert could answer")

    def log_request(self, *_: object) -> None:
        """A line for each request would bury the rest of the run's log."""

    def _question(self) -> Question:
        length = self.headers.get("Content-Length", "")
        if not length.isdecimal() or int(length) > MAX_BODY_BYTES:
            raise ValueError(f"Content-Length must be given, and at most {MAX_BODY_BYTES}")
        try:
            body = json.loads(self.rfile.read(int(length)))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"The body is not JSON: {error}") from None
        texts = []
        for name in ("question", "context"):
            text = body.get(name) if isinstance(body, dict) else None
            if not isinstance(text, str) or not text.strip():
                raise ValueError(f"The body must be an object with text in {name!r}")
            # Half a surrogate pair would fail the tokenizer, and with it the whole batch.
            texts.append(text.encode(errors="replace").decode())
        return Question(*texts)

    def _json(self, status: HTTPStatus, **body: object) -> None:
        self._send(status, json.dumps(body) + "\n", "application/json")

    def _send(self, status: HTTPStatus, text: str, content_type: str) -> None:
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(text.encode())))
            self.end_headers()
            self.wfile.write(text.encode())
