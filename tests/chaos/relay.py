"""An HTTP proxy from one loopback port to another, for a subclass to meddle with."""

import http.client
import threading
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from tests.support.patience import PATIENCE

_OF_ONE_HOP = ("connection", "content-length", "transfer-encoding")


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes


def forward(request, port):
    """None if no whole reply came."""
    link = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    with closing(link), suppress(OSError, http.client.HTTPException):
        link.request(request.method, request.path, request.body, request.headers)
        response = link.getresponse()
        return Reply(response.status, _end_to_end(response.headers), response.read())
    return None


def _end_to_end(headers):
    return {key.lower(): value for key, value in headers.items() if key.lower() not in _OF_ONE_HOP}


class Relay(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def answer(self, request):
        """A Reply, or None to hang up."""
        raise NotImplementedError


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(ConnectionError):  # its client has been killed
            super().handle()

    def do_GET(self):
        length = int(self.headers.get("Content-Length", 0))
        request = Request(
            self.command, self.path, _end_to_end(self.headers), self.rfile.read(length)
        )
        if len(request.body) == length and (reply := self.server.answer(request)):
            self.send_response_only(reply.status)
            for name, value in (reply.headers | {"content-length": len(reply.body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

    do_POST = do_GET


class Trap:
    """Holds a caller at the worst moment: its request has taken effect, and it does not know."""

    def __init__(self):
        self._set = False
        self._sprung, self._opened = threading.Event(), threading.Event()

    @contextmanager
    def catching(self, lure):
        """The block runs while a caller is held."""
        self._sprung.clear()
        self._opened.clear()
        self._set = True
        try:
            lure()
            assert self._sprung.wait(PATIENCE), f"nothing came of {lure.__name__}"
            yield
        finally:
            self._set = False
            self._opened.set()

    def step_in(self):
        """Returns whether the caller was caught."""
        caught, self._set = self._set, False
        if caught:
            self._sprung.set()
            self._opened.wait()
        return caught
