"""The `gpuledger` command, unable to start a program or to connect to anything but its Redis.

So no generated value can make it call out: a request that tried would fail, and be reported.
PostgreSQL's client is not Python's, and is left alone. `seed` stores the sample data.
"""

import json
import os
import socket
import sys
from urllib.parse import urlsplit

import django
import time_machine
from django.utils import timezone

from gpuledger import cli

REDIS = urlsplit(os.environ["REDIS_URL"])
REDIS_PORT = REDIS.port or 6379
REDIS_ADDRESSES = {found[4][:2] for found in socket.getaddrinfo(REDIS.hostname, REDIS_PORT)}


def refuse_calls_out(event, arguments):
    if event == "socket.connect":
        allowed = arguments[1][:2] in REDIS_ADDRESSES
    elif event == "socket.getaddrinfo":
        allowed = arguments[0] in (REDIS.hostname, "127.0.0.1", "localhost")
    else:
        allowed = event not in ("socket.gethostbyname", "socket.sendto", "subprocess.Popen")
    if not allowed:
        raise RuntimeError(f"The server called out: {event} {arguments}")


def seed():
    django.setup()
    from tests.core.helpers import VALID
    from tests.support import sample_data

    with time_machine.travel(timezone.now().replace(microsecond=0), tick=False):
        sample_data.build()
    print(json.dumps(VALID))


sys.addaudithook(refuse_calls_out)
if sys.argv[1:] == ["seed"]:
    seed()
else:
    cli.main()
