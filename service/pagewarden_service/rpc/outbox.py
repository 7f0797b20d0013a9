"""Bounds what gRPC holds for clients that do not read it."""

import asyncio
from contextlib import suppress
from typing import Any, NoReturn, TypeAlias
from weakref import WeakKeyDictionary, ref

import grpc

from pagewarden_service import errors, limits

_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
_Task: TypeAlias = "asyncio.Task[Any]"

_ALWAYS_SENT_BYTES = 16 * 1024  # the bound on open calls covers these
_CALL_HOLDER = "_schedule_rpc_coro"  # grpc.aio's task that starts a handler, and holds its call


class Outbox:
    def __init__(self, stall_timeout: float) -> None:
        self._stall_timeout = stall_timeout
        self._room = limits.UNREAD_REPLY_BYTES
        self._stalled_streams = 0
        self._holders: WeakKeyDictionary[_Task, ref[_Task]] = WeakKeyDictionary()
        asyncio.get_running_loop().set_task_factory(self._create_task)

    async def reply(self, context: _Context, data: bytes) -> bool:
        """Sends a unary RPC's reply. False if the client went away first."""
        if len(data) > limits.MAX_REPLY_BYTES:
            raise errors.reply_too_large(len(data))
        weight = len(data) if len(data) > _ALWAYS_SENT_BYTES else 0
        if weight > self._room:
            raise errors.replies_unread()
        self._room -= weight
        try:
            async with asyncio.timeout(self._stall_timeout):
                await context.write(data)
        except grpc.aio.InternalError:
            return False
        except TimeoutError:
            self._reset_stream()
        finally:
            self._room += weight
        return True

    async def end_stalled(self, context: _Context) -> NoReturn:
        """Sends the status that is set. It waits behind the message that was not read."""
        self._stalled_streams += 1
        try:
            if self._stalled_streams <= limits.MAX_STALLED_STREAMS:
                with suppress(TimeoutError, grpc.aio.InternalError):
                    async with asyncio.timeout(limits.STALLED_STREAM_SECONDS):
                        await context.abort(context.code())
        finally:
            self._stalled_streams -= 1
        self._reset_stream()

    def _reset_stream(self) -> NoReturn:
        """Frees what gRPC holds for this task's call. Its client sees CANCELLED.

        grpc.aio gives a server no way to cancel a call, but gRPC cancels one that nothing refers
        to. Two tasks do: this one, and the one that started it.
        """
        handler = asyncio.current_task()
        assert handler
        if handler in self._holders and (holder := self._holders[handler]()):
            holder.cancel()
        raise asyncio.CancelledError

    def _create_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> _Task:
        task, creator = asyncio.Task(work, loop=loop, **options), asyncio.current_task(loop)
        if creator and getattr(creator.get_coro(), "__name__", "") == _CALL_HOLDER:
            self._holders[task] = ref(creator)
        return task
