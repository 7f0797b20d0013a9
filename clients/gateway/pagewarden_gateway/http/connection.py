"""uvicorn's HTTP/1.1 connection, with the limits on time and number that it lacks.

It is the one on h11, since that on httptools takes headers of any size, and loses the body of a
request that offers an upgrade to HTTP/2, as Java's client does.
"""

import asyncio
import math
from typing import Any

import h11
from pydantic_core import to_json
from uvicorn.protocols.http.h11_impl import H11Protocol

from pagewarden_gateway import errors, limits
from pagewarden_gateway.http.writing import error_response
from pagewarden_gateway.settings import Settings

_CHECK_SECONDS = 0.5


class Connection(H11Protocol):
    def __init__(self, *, settings: Settings, max_connections: int, **uvicorns: Any) -> None:
        super().__init__(**uvicorns)
        self._settings = settings
        self._max_connections = max_connections
        self._phase: object = None
        self._phase_began = self._last_progress = self.loop.time()
        self._unsent_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check()
        surplus = len(self.connections) - self._max_connections
        if surplus > limits.SPARE_CONNECTIONS:
            transport.abort()
        elif surplus > 0:
            refusal = errors.unavailable("The gateway has too many connections.")
            self.app = error_response(refusal, {"connection": "close"})

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def send_400_response(self, msg: str) -> None:
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            message = f"This is not HTTP/1.1 with at most {limits.MAX_HEADER_BYTES} header bytes."
            body = to_json(errors.HttpError(400, "invalid_request", message).body)
            self.transport.write(
                b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\n"
                b"connection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
            )
        if self.cycle:  # its handler may run before connection_lost does, and must not write
            self.cycle.disconnected = True
        self.transport.close()

    def _check(self) -> None:
        """One timer serves the whole connection, since a token is too cheap to have its own."""
        self._timer = self.loop.call_later(_CHECK_SECONDS, self._check)
        now, patience = self.loop.time(), self._patience()
        if (phase := (self.cycle, self.conn.their_state, patience)) != self._phase:
            self._phase, self._phase_began = phase, now
        unsent = self.transport.get_write_buffer_size()
        if unsent < self._unsent_bytes or not (unsent or self.flow.write_paused):
            self._last_progress = now
        self._unsent_bytes = unsent
        if now - self._last_progress > self._settings.stall_timeout:
            self.transport.abort()
        elif now - self._phase_began > patience and not self.transport.is_closing():
            self.transport.close()

    def _patience(self) -> float:
        """How long the client may take over what it is sending now."""
        if self.conn.their_state is h11.SEND_BODY:
            return limits.BODY_SECONDS
        if self.conn.their_state is not h11.IDLE:
            return math.inf
        is_between_requests = self.cycle and not self.conn.trailing_data[0]
        return limits.IDLE_SECONDS if is_between_requests else self._settings.header_timeout
