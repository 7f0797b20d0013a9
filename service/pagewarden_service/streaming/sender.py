"""Writes a stream's messages, and gives up on a client that has stopped reading."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import grpc

from pagewarden_service import errors


class Sender:
    """Only one message is ever waiting in gRPC. Later tokens wait as ids, within their budget."""

    def __init__(self, context: "grpc.aio.ServicerContext[Any, Any]", stall_timeout: float) -> None:
        self._context = context
        self._stall_timeout = stall_timeout
        self._loop = asyncio.get_running_loop()
        self._writing_since: float | None = None

    async def send_all(
        self, responses: AsyncGenerator[Any, Any], encode: Callable[[Any], bytes]
    ) -> bool:
        """False if the client went away first, which is nobody's fault."""
        async with aclosing(responses):
            try:
                async with asyncio.timeout(None) as self._stall:
                    self._check_for_stall()
                    async for response in responses:
                        data = encode(response)
                        self._writing_since = self._loop.time()
                        await self._context.write(data)
                        self._writing_since = None
            except grpc.aio.InternalError:
                return False
            except TimeoutError:
                if not self._stall.expired():
                    raise
                # Raised inside the handler, so that it cleans up and logs as for any error.
                await responses.athrow(errors.slow_consumer(self._stall_timeout))
            finally:
                self._watchdog.cancel()
        return True

    def _check_for_stall(self) -> None:
        """One timer serves the whole stream, since a message is too cheap to have its own."""
        now = self._loop.time()
        due = (self._writing_since or now) + self._stall_timeout
        if due <= now:
            self._stall.reschedule(now)
        else:
            self._watchdog = self._loop.call_at(due, self._check_for_stall)
