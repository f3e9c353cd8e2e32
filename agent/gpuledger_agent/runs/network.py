"""How the nodes of a run find each other."""

from __future__ import annotations

import contextlib
import fcntl
import random
import socket
import struct
from urllib.parse import urlsplit

from gpuledger_agent.errors import Unavailable

# Below the range that the kernel lends to outgoing connections, so a port stays free during set-up.
_PORTS = range(20000, 30000)
_SIOCGIFADDR = 0x8915


def own_address(server: str) -> str:
    """This end of the route to the server, or else the host's name. No packet is sent."""
    with contextlib.suppress(OSError):
        routes = socket.getaddrinfo(urlsplit(server).hostname, 9, type=socket.SOCK_DGRAM)
        for family, kind, _, _, target in sorted(routes, key=lambda route: route[0]):  # IPv4 first
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(target)
                return str(probe.getsockname()[0]).partition("%")[0]
    return socket.gethostname()


def free_port() -> int:
    for port in random.sample(_PORTS, 100):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("", port))
            return port
    raise Unavailable(f"No port from {_PORTS[0]} to {_PORTS[-1]} is free")


def interface_of(address: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None
