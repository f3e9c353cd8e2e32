"""The agent's standing with the server: enrolment, its credential, and requests made with it."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator

from gpuledger_agent import aws
from gpuledger_agent.config import Config
from gpuledger_agent.errors import Final, Unavailable
from gpuledger_agent.limits import Json
from gpuledger_agent.recorder import Recorder
from gpuledger_agent.spool import Spool
from gpuledger_agent.spot.notices import Notice
from gpuledger_agent.state import State
from gpuledger_agent.transport import Endpoint, Reply, is_header_safe, is_loopback

log = logging.getLogger(__name__)

NOTICE_TIMEOUT = 5.0
POLL_TIMEOUT = 15.0
MAX_ORDERS_BYTES = 16 * 1024 * 1024
HOW_TO_ENROL = "Give --token or set GPULEDGER_TOKEN; the server's Add a host page makes one."
_STATUSES = {
    "awaiting_approval": " An admin must approve it under Settings > Hosts.",
    "awaiting_sync": " The server has not yet synced its EC2 instance.",
}


class Session:
    def __init__(self, config: Config, state: State, spool: Spool, recorder: Recorder) -> None:
        self._config = config
        self._state = state
        self._spool = spool
        self._recorder = recorder
        self._server = Endpoint(config.server, timeout=30, use_proxy=not is_loopback(config.server))
        self._identity: aws.Identity | None = None
        self._must_enrol = state.credential is None
        self._just_revoked = False

    @property
    def is_enrolled(self) -> bool:
        # Until the instance is identified, the credential may be one that came with an image.
        identified = self._identity is not None or not self._config.metadata_url
        return identified and not self._must_enrol

    def open(self) -> None:
        """Do whatever is left to do before a report can be sent; usually nothing."""
        if self._config.metadata_url and self._identity is None:
            identity = aws.Metadata(self._config.metadata_url).identity()
            self._adopt(identity.instance_id)
            self._identity = identity
        if self._must_enrol:
            self._enrol()
        if not self._recorder.clock_checked:
            # A report can never change once sent, so learn the time without sending one.
            self._recorder.check_clock(self._server.request("GET", "/healthz", {}))

    def deliver(self, reports: list[bytes]) -> str | None:
        """Returns None once the server has stored them all, or its reason for refusing them."""
        body = b'{"reports":[%b]}' % b",".join(reports)
        reply = self._post("/api/v1/agent/reports/", self._state.credential, body)
        # Only JSON is known to come from the server. A proxy's page must not cost any data.
        answer = reply.json
        if reply.status == 202 and answer is not None:
            self._just_revoked = False
            self._recorder.check_clock(reply)
            return None
        if reply.status == 400 and answer is not None:
            self._recorder.check_clock(reply)  # a wrong clock could be the reason
            return reply.detail
        if reply.status == 413:
            return "It is too large."
        if reply.status == 401 and answer is not None:
            self._revoked(reply)
        raise reply.unexpected()

    def announce(self, notice: Notice) -> str | None:
        """Returns None once the server has stored it, or its reason for refusing it.

        Safe on any thread, because it leaves enrolment to `open` and changes nothing.
        """
        if not self.is_enrolled:
            raise Unavailable("This host is not enrolled yet.")
        body = json.dumps(notice._asdict()).encode()
        reply = self._post("/api/v1/agent/notices/", self._state.credential, body, NOTICE_TIMEOUT)
        if reply.status == 202:
            return None
        if reply.status == 400 and reply.json is not None:
            return reply.detail
        raise reply.unexpected()

    def poll(self, body: bytes) -> Reply:
        """Ask about jobs. Like `announce`, it is safe on any thread."""
        headers = _headers(self._state.credential)
        path = "/api/v1/agent/jobs/"
        return self._server.request("POST", path, headers, body, POLL_TIMEOUT, MAX_ORDERS_BYTES)

    def download(self, path: str) -> Iterator[bytes]:
        """Safe on any thread."""
        if not self.is_enrolled:
            raise Unavailable("This host is not enrolled yet.")
        return self._server.download(path, {"Authorization": f"Bearer {self._state.credential}"})

    def _revoked(self, reply: Reply) -> None:
        refusal = f"The server no longer accepts this host's credential. {reply.detail}"
        if self._config.token is None:
            raise Final(f"{refusal} {HOW_TO_ENROL}")
        if self._just_revoked:
            raise Final(refusal)
        self._must_enrol = self._just_revoked = True

    def _adopt(self, instance_id: str) -> None:
        """State that was not made on this instance probably came with its image."""
        state = self._state
        if not state.install_secret or state.instance_id == instance_id:
            state.instance_id = instance_id
            return
        origin = f"copied from {state.instance_id}" if state.instance_id else "made without --cloud"
        cause = f"The state directory was {origin}, so {instance_id} must enrol as a new host."
        if self._config.token is None:
            raise Final(f"{cause} {HOW_TO_ENROL}")
        log.warning("%s Discarding the earlier host's unsent reports.", cause)
        self._spool.forget_earlier_runs()  # first, so that a crash cannot leave them ours
        state.start_afresh(instance_id)
        self._must_enrol = True

    def _enrol(self) -> None:
        state = self._state
        if not state.install_secret:
            state.start_afresh(state.instance_id)
        enrollment: Json = {"install_secret": state.install_secret, "name": self._config.name}
        if self._identity:
            _, document, signature = self._identity
            enrollment["cloud"] = {"provider": "aws", "document": document, "signature": signature}
        body = json.dumps(enrollment).encode()
        reply = self._post("/api/v1/agent/enroll/", self._config.token, body)
        answer = reply.json or {}
        if reply.status in (400, 401, 403) and answer:
            raise Final(f"The server refused to enrol this host. {reply.detail}")
        credential = answer.get("credential")
        if reply.status != 201 or not isinstance(credential, str) or not is_header_safe(credential):
            raise reply.unexpected()
        state.credential = credential
        self._must_enrol = False
        try:
            state.save()
        except Unavailable as error:
            log.warning("%s The next start will need the token again.", error)
        self._recorder.check_clock(reply)
        status = _STATUSES.get(str(answer.get("status")), "")
        log.info("Enrolled as host %s.%s", answer.get("host_id"), status)

    def _post(
        self, path: str, bearer: str | None, body: bytes, timeout: float | None = None
    ) -> Reply:
        return self._server.request("POST", path, _headers(bearer), body, timeout)


def _headers(bearer: str | None) -> dict[str, str]:
    return {
        "Authorization": f"Bearer {bearer}",
        "Content-Type": "application/json",
        "Accept": "application/json",
    }
