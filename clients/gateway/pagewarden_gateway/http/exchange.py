"""One request and its reply. Whatever goes wrong in it, the client gets an error of ours."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing, closing

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

from pagewarden import PagewardenError
from pagewarden_gateway import errors
from pagewarden_gateway.api.reply import Reply
from pagewarden_gateway.errors import HttpError
from pagewarden_gateway.field_names import FieldNames
from pagewarden_gateway.http import caller
from pagewarden_gateway.http.bodies import Bodies
from pagewarden_gateway.http.writing import error_response, json_response
from pagewarden_gateway.upstream import Generation, Upstream

Handler = Callable[["Exchange"], Awaitable[None]]

_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",  # or nginx holds the events back
}


class Exchanges:
    """What they share."""

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream
        self.bodies = Bodies()
        self.live: set[Exchange] = set()

    def cut_short(self) -> None:
        for exchange in self.live:
            exchange.interrupt()


class Endpoint:
    """A handler as an ASGI application."""

    def __init__(self, exchanges: Exchanges, handler: Handler) -> None:
        self._exchanges = exchanges
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(self._exchanges, Request(scope, receive), send).run(self._handler)


class Exchange:
    def __init__(self, shared: Exchanges, request: Request, send: Send) -> None:
        self.shared = shared
        self.request = request
        self.request_id = ""
        self.names = FieldNames()
        self._send = send
        self._interruption = asyncio.timeout(None)
        self._streaming: Reply | None = None  # once its status line has gone
        self._answer: object = None

    async def run(self, handler: Handler) -> None:
        try:
            async with self._interruption:
                self.shared.live.add(self)
                self.request_id = caller.request_id(self.request.headers)
                with caller.acting_for(self.request.headers):
                    await handler(self)
        except ClientDisconnect:
            return
        except Exception as exception:
            error: HttpError | None = self._explain(exception)
        else:
            error = None
        finally:
            self.shared.live.discard(self)
        await self._end(error)

    def interrupt(self) -> None:
        if self in self.shared.live and not self._interruption.expired():
            self._interruption.reschedule(0)

    def answer(self, body: object) -> None:
        self._answer = body

    async def generate(self, reply: Reply) -> None:
        """Runs what the reply asks for, and stops that if the connection closes."""
        client = self.shared.upstream.client
        watcher = asyncio.create_task(self._interrupt_when_gone())
        try:
            with closing(Generation(client, self.request_id, reply.choices)) as generation:
                affinity = caller.affinity(self.request.headers)
                generation.send([each | affinity for each in reply.requests])
                async with aclosing(generation.messages()) as messages:
                    if not reply.is_streamed:
                        # At once: the server ends a stream left unread while others queue.
                        everything = [message async for message in messages]
                        await reply.prepare(client)
                        await reply.spellings.learn(client, everything)
                        return self.answer(reply.whole(everything, generation.usage))
                    await generation.admitted()
                    await reply.prepare(client)
                    await self._begin_stream(reply)
                    async for message in messages:
                        if message.logprobs or message.prompt_logprobs:
                            await reply.spellings.learn(client, [message])
                        await self._write(reply.events(message))
                await self._write(reply.closing(generation.usage))
        finally:
            watcher.cancel()

    async def _interrupt_when_gone(self) -> None:
        while (await self.request.receive())["type"] != "http.disconnect":
            pass
        self.interrupt()

    async def _begin_stream(self, reply: Reply) -> None:
        headers = {**_STREAM_HEADERS, "x-request-id": self.request_id}
        raw = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        self._streaming = reply
        await self._write(reply.opening())

    async def _write(self, data: bytes) -> None:
        if data:
            await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def _end(self, error: HttpError | None) -> None:
        if self._streaming:
            last = self._streaming.failure(error) if error else b""
            await self._send({"type": "http.response.body", "body": last})
            return
        headers = {"x-request-id": self.request_id} if self.request_id else {}
        response = error_response(error, headers) if error else json_response(self._answer, headers)
        await response(self.request.scope, self.request.receive, self._send)

    def _explain(self, exception: Exception) -> HttpError:
        if isinstance(exception, HttpError):
            error = exception
        elif isinstance(exception, PagewardenError):
            self.shared.upstream.note(exception)
            error = errors.from_server(exception, self.names)
        elif self._interruption.expired():
            error = errors.draining()  # or else the client has gone, and hears nothing
        else:
            error = errors.incident(exception)
        # Its frames hold the body, and form a cycle with it that the collector is slow to find.
        exception.__traceback__ = exception.__context__ = None
        return error
