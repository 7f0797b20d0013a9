"""The server or the fleet, as the routes need it."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

import structlog

from pagewarden import AsyncClient, AsyncStream, FinishReason, GenerateResponse, PagewardenError
from pagewarden.v1.inference_pb2 import ModelInfoResponse, Usage
from pagewarden_gateway import errors

log = structlog.get_logger()

_INFO_SECONDS = 10  # a fleet's model can be replaced under us
_COMPLAINT_SECONDS = 10
TIMEOUT = 10  # seconds, for calls that do no work


class Upstream:
    def __init__(self, latest_client: Callable[[], AsyncClient]) -> None:
        self._latest_client = latest_client
        self._info = ModelInfoResponse()
        self._asked_at = self._complained_at = -math.inf

    @property
    def client(self) -> AsyncClient:
        """New certificates bring a new one."""
        return self._latest_client()

    async def model_info(self) -> ModelInfoResponse:
        """Recent, so it proves nothing about the caller's key."""
        if time.monotonic() - self._asked_at > _INFO_SECONDS:
            return await self.fresh_model_info()
        return self._info

    async def fresh_model_info(self) -> ModelInfoResponse:
        """It is kept, so that an adapter which has been listed can be selected."""
        self._info = await self.client.model_info(timeout=TIMEOUT)
        self._asked_at = time.monotonic()
        return self._info

    def note(self, error: PagewardenError) -> None:
        """The operator gets the cause that the caller must not."""
        if not error.reason and time.monotonic() - self._complained_at > _COMPLAINT_SECONDS:
            self._complained_at = time.monotonic()
            log.warning("server_unreachable", code=error.code.name, cause=error.message)


class Generation:
    """One Generate for each prompt, read as one stream whose choices are numbered through."""

    def __init__(self, client: AsyncClient, request_id: str, choices: int) -> None:
        self.usage = Usage()
        self._client = client
        self._request_id = request_id
        self._choices = choices
        self._finished = 0  # choices, of all the prompts
        self._streams: list[AsyncStream] = []
        self._reads: dict[asyncio.Future[GenerateResponse | None], int] = {}

    def send(self, requests: Sequence[dict[str, Any]]) -> None:
        for place, options in enumerate(requests):
            request_id = f"{self._request_id}-{place}" if place else self._request_id
            self._streams.append(self._client.generate(**options, request_id=request_id))
            self._read(place)

    async def admitted(self) -> None:
        """Returns once every one has a message, which nothing has before it is admitted."""
        done, _ = await asyncio.wait(self._reads, return_when=asyncio.FIRST_EXCEPTION)
        for read in self._reads:
            if read in done and (first := read.result()):
                _refuse_if_cancelled(first)

    async def messages(self) -> AsyncGenerator[GenerateResponse, None]:
        """Reads at most one message ahead in each stream, so a slow reader slows the server's."""
        while len(self._reads) > 1:
            done, _ = await asyncio.wait(self._reads, return_when=asyncio.FIRST_COMPLETED)
            for read in sorted(done, key=self._reads.__getitem__):
                place = self._reads.pop(read)
                if message := read.result():
                    self._read(place)
                    yield self._count(message, place)
        for read, place in self._reads.items():  # a lone stream needs no task for each message
            message = await read
            while message:
                yield self._count(message, place)
                message = await anext(self._streams[place], None)
        if self._finished < len(self._streams) * self._choices:
            raise errors.unavailable("The server's answer broke off.")

    def close(self) -> None:
        for stream in self._streams:
            stream.close()
        for read in self._reads:
            if not read.cancel() and not read.cancelled():
                read.exception()  # or asyncio logs it as lost

    def _read(self, place: int) -> None:
        async def read() -> GenerateResponse | None:
            return await anext(self._streams[place], None)

        self._reads[asyncio.create_task(read())] = place

    def _count(self, message: GenerateResponse, place: int) -> GenerateResponse:
        if message.finish_reason:
            _refuse_if_cancelled(message)
            self._finished += 1
            own = ("completion_tokens", "reasoning_tokens", "rolls")
            shared = ("prompt_tokens", "cached_tokens", "truncated_tokens")
            for name in own if message.index else own + shared:
                setattr(self.usage, name, getattr(self.usage, name) + getattr(message.usage, name))
        if place:
            message.index += place * self._choices
        return message


def _refuse_if_cancelled(message: GenerateResponse) -> None:
    """OpenAI has no such finish reason, and any other would pass for a whole answer."""
    if message.finish_reason == FinishReason.FINISH_REASON_CANCELLED:
        raise errors.cancelled()
