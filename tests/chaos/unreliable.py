"""AWS and the mail server, as they are on a bad day."""

import asyncio
import threading
import time
from urllib.parse import parse_qs

from tests.chaos.relay import Relay, Reply, Trap, forward
from tests.support.smtp import SmtpServer

# Longer than the product waits. The call then takes effect, with nobody to hear of it.
_HANG_S = 23
_THROTTLED = b"""<Response><Errors><Error><Code>RequestLimitExceeded</Code>
<Message>Request limit exceeded.</Message></Error></Errors></Response>"""
_STS_THROTTLED = b"""<ErrorResponse><Error><Code>Throttling</Code>
<Message>Rate exceeded</Message></Error></ErrorResponse>"""


class Aws(Relay):
    """In front of moto. It also honours a launch's client token, as AWS does and moto does not."""

    def __init__(self, moto):
        super().__init__()
        self._moto, self._launched, self._launching = moto, {}, threading.Lock()
        self.throttling = self.hanging = False
        self.throttled = self.hung = 0
        self.launch_trap = Trap()

    def answer(self, request):
        asked = {name: values[0] for name, values in parse_qs(request.body.decode()).items()}
        if self.throttling and "Action" in asked:
            self.throttled += 1
            if asked["Action"] == "GetCallerIdentity":
                return Reply(400, {}, _STS_THROTTLED)
            return Reply(503, {}, _THROTTLED)
        if self.hanging:
            self.hung += 1
            time.sleep(_HANG_S)
        if asked.get("Action") != "RunInstances":
            return forward(request, self._moto.port)
        with self._launching:
            token = asked["ClientToken"]
            reply = self._launched.get(token) or forward(request, self._moto.port)
            if reply and reply.status == 200:
                self._launched[token] = reply
        return None if self.launch_trap.step_in() else reply


class MailServer(SmtpServer):
    def __init__(self):
        super().__init__()
        self.trap = Trap()

    async def handle_DATA(self, server, session, envelope):
        accepted = await super().handle_DATA(server, session, envelope)
        await asyncio.to_thread(self.trap.step_in)
        return accepted
