"""Takes requests off the wire, a bounded number at a time, and large ones at a bounded pace."""

import asyncio
from typing import Any

import grpc

from pagewarden_service import errors, limits
from pagewarden_service.access.directory import current_caller
from pagewarden_service.intake.line import Line

_PARSED_AT_ONCE_BYTES = 16 * 1024
_RECHECK_SECONDS = 0.1


class Inbox:
    """A request's size is unknown until it has come, so each counts as the largest until then."""

    def __init__(self, places: int) -> None:
        self._arriving = Line("received", places, places * (1 + limits.WAITING_PER_UPLOAD))
        self._parsing = Line("read", 1, places * limits.UNPARSED_BYTES_PER_UPLOAD)

    async def take(self, context: "grpc.aio.ServicerContext[Any, Any]") -> bytes | None:
        """The request, to be parsed and checked before the next await. None if none was sent."""
        data = await self._receive(context)
        if not isinstance(data, bytes):
            return None
        if len(data) > _PARSED_AT_ONCE_BYTES:
            await self._wait_to_parse(len(data))
        return data

    async def _receive(self, context: "grpc.aio.ServicerContext[Any, Any]") -> object:
        loop, tenant = asyncio.get_running_loop(), current_caller.get().tenant
        # The newest goes first, so that senders who have stalled cost it one wait, however many.
        await self._arriving.enter(tenant, -loop.time(), 1, limits.MAX_UPLOAD_SECONDS)
        timer: asyncio.TimerHandle

        def make_way() -> None:
            nonlocal timer
            if not self._arriving.is_waited_for:
                timer = loop.call_later(_RECHECK_SECONDS, make_way)
            elif not limit.expired():
                limit.reschedule(loop.time())

        timer = loop.call_later(limits.CONTESTED_UPLOAD_SECONDS, make_way)
        try:
            async with asyncio.timeout(limits.MAX_UPLOAD_SECONDS) as limit:
                return await context.read()
        except TimeoutError:
            raise errors.slow_upload() from None
        finally:
            timer.cancel()
            self._arriving.leave(1)

    async def _wait_to_parse(self, size: int) -> None:
        """Protobuf holds the GIL, so no thread would help. The next waits as long as this took."""
        tenant = current_caller.get().tenant
        await self._parsing.enter(tenant, size, size, limits.MAX_UPLOAD_SECONDS)
        loop = asyncio.get_running_loop()
        began = loop.time()
        loop.call_soon(lambda: loop.call_later(loop.time() - began, self._parsing.leave, size))
