import email
import email.policy
import itertools
import os
import random
import socket
from contextlib import suppress

from aiosmtpd.controller import Controller


def _own_ports():
    """Below those that the system gives to connections, and apart from other test workers'."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = list(range(16_000 + worker % 16 * 1000, 17_000 + worker % 16 * 1000))
    random.SystemRandom().shuffle(ports)  # for the sake of a second run on this machine
    return itertools.cycle(ports)


_ports = _own_ports()


def free_port():
    """One that nothing will take before its server has started."""
    for port in itertools.islice(_ports, 1000):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


class SmtpServer:
    """Keeps each message in `messages`, with its envelope's addresses as `.delivered_to`."""

    def __init__(self, **options):
        self._options = options
        self.port = free_port()
        self.url = f"smtp://127.0.0.1:{self.port}"
        self.messages = []
        self.refused = set()
        self._controller = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        self._controller = Controller(self, hostname="127.0.0.1", port=self.port, **self._options)
        self._controller.start()

    def stop(self):
        if self._controller:
            self._controller.stop()
            self._controller = None

    async def handle_RCPT(self, server, session, envelope, address, options):
        if address in self.refused:
            return "450 Mailbox is busy"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        message.delivered_to = envelope.rcpt_tos
        self.messages.append(message)
        return "250 OK"
