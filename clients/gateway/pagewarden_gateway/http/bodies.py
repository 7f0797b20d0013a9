"""Reads bodies, within a bound on the memory that all of them take."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import Request

from pagewarden_gateway import errors, limits
from pagewarden_gateway.errors import HttpError

_CONTAINER_BYTES = 64  # what an array or an object takes once it is parsed


class Bodies:
    def __init__(self) -> None:
        self._held = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """It counts until the block ends, since what was parsed from it lives as long."""
        _check_headers(request)
        body, weight = bytearray(), 0
        try:
            async for chunk in request.stream():
                body += chunk
                more = len(chunk) + _CONTAINER_BYTES * (chunk.count(b"[") + chunk.count(b"{"))
                weight += more
                self._held += more
                if len(body) > limits.MAX_BODY_BYTES or weight > limits.ALL_BODIES_BYTES // 4:
                    raise errors.too_large()
                if weight > limits.SMALL_BODY_BYTES and self._held > limits.ALL_BODIES_BYTES:
                    raise errors.busy("The gateway holds too many large requests.")
            whole = bytes(body)
            del body
            yield whole
        finally:
            self._held -= weight


def _check_headers(request: Request) -> None:
    headers = request.headers
    if int(headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:  # h11 has checked its form
        raise errors.too_large()
    if headers.get("content-encoding", "identity").lower() != "identity":
        raise HttpError(415, "unsupported_media_type", "Send the body with no Content-Encoding.")
    # Any web page may post a form to loopback. For JSON, its browser has to ask first.
    media_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    if "origin" in headers and media_type != "application/json":
        raise HttpError(415, "unsupported_media_type", "Content-Type must be application/json.")
