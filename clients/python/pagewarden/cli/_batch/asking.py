"""Gets one line's outcome, and tells a line's own failure from one that is the server's."""

import asyncio
import random
import time
from dataclasses import dataclass, field

import grpc

from pagewarden._async_client import AsyncClient, AsyncStream
from pagewarden._fleet import is_gone
from pagewarden.cli._batch.lines import Entry
from pagewarden.cli._batch.records import Outcome
from pagewarden.errors import (
    CacheBusyError,
    DuplicateRequestIdError,
    InvalidRequestError,
    PagewardenError,
    RequestCancelledError,
    SlowConsumerError,
    TransportError,
)
from pagewarden.v1 import inference_pb2 as pb

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0  # seconds, where the server suggests none
_MOST_BREAKS = 5  # of one line's answer; more, and the line itself may be the cause

# A duplicate's twin will end, and a stream is left unread while this process is suspended.
_PASSING = (CacheBusyError, DuplicateRequestIdError, SlowConsumerError)
_OF_THE_CALLER = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.PERMISSION_DENIED)


@dataclass
class Asker:
    client: AsyncClient
    patience: float  # seconds without a ready server
    priority: int | None  # for a line that has none
    affinity: str | None  # likewise
    obstacle: PagewardenError | None = field(default=None, init=False)  # since the last answer

    async def ask(self, entry: Entry) -> Outcome:
        """Returns the answer, or the line's own failure. Raises one that every line would meet."""
        if isinstance(entry.request, PagewardenError):
            return entry.request
        pause, breaks, gone_since = _FIRST_PAUSE, 0, None
        while True:
            messages: list[pb.GenerateResponse] = []
            try:
                async with self._send(entry.request, entry) as stream:
                    async for message in stream:
                        messages.append(message)
            except PagewardenError as error:
                if not (isinstance(error, _PASSING) or is_gone(error)):
                    return _own_failure(error)
                now = time.monotonic()
                if messages or not is_gone(error):  # a server was there
                    gone_since = None
                elif now - (gone_since := gone_since or now) >= self.patience:
                    raise
                if messages and (breaks := breaks + 1) == _MOST_BREAKS:
                    return _broken(error)
                self.obstacle = error
                seconds = (error.retry_after or pause) * random.uniform(1, 1.2)
                await asyncio.sleep(min(seconds, self.patience))
                pause = min(2 * pause, _LONGEST_PAUSE)
            else:
                self.obstacle = None
                return _unless_cancelled(messages)

    def _send(self, request: pb.GenerateRequest, entry: Entry) -> AsyncStream:
        if not entry.has_priority:
            request.priority = self.priority or 0
        affinity = self.affinity if entry.affinity is None else entry.affinity
        digest = self.client._affinity_of(affinity, request.chat)
        return AsyncStream(self.client, request, self.client._call_options(None, digest))


def _own_failure(error: PagewardenError) -> PagewardenError:
    if isinstance(error, TransportError) and error.code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        # gRPC's own refusal of a message that is too large.
        return InvalidRequestError(error.message, code=error.code, reason="INVALID_REQUEST")
    if isinstance(error, TransportError) or error.code in _OF_THE_CALLER:
        raise error
    return error


def _broken(last: PagewardenError) -> PagewardenError:
    message = f"The answer broke off {_MOST_BREAKS} times, last with: {last.message}"
    return PagewardenError(message, code=last.code, reason="ANSWER_BROKEN", metadata=last.metadata)


def _unless_cancelled(messages: list[pb.GenerateResponse]) -> Outcome:
    if any(message.finish_reason == pb.FINISH_REASON_CANCELLED for message in messages):
        code, reason = grpc.StatusCode.ABORTED, "REQUEST_CANCELLED"
        return RequestCancelledError("The request was cancelled.", code=code, reason=reason)
    return messages
