"""The asyncio client."""

# A timeout is a gRPC deadline, which the server sees, so asyncio.timeout cannot stand in for it.
# ruff: noqa: ASYNC109

import asyncio
import contextlib
import copy
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar, Unpack, cast

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pagewarden import _fleet, _silence
from pagewarden._attempts import Attempts
from pagewarden._base import BaseClient, Link
from pagewarden._completion import Completion, gather
from pagewarden._request import (
    ChatOptions,
    GenerateOptions,
    ScoreOptions,
    cancel_request,
    detokenize_request,
    generate_request,
    listing_request,
    score_request,
    tokenize_request,
)
from pagewarden._target import Route
from pagewarden._tools import ChatMessage
from pagewarden._transport import CallOptions, typed_errors
from pagewarden.errors import PagewardenError, TransportError
from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from pagewarden.v1.inference_pb2_grpc import InferenceServiceAsyncStub

_Reply = TypeVar("_Reply")
_Link: TypeAlias = Link[grpc.aio.Channel, "InferenceServiceAsyncStub"]
_Method: TypeAlias = "Callable[[_Link], grpc.aio.UnaryUnaryMultiCallable[Any, _Reply]]"
_Attempts: TypeAlias = Attempts[grpc.aio.Channel, "InferenceServiceAsyncStub", pb.GenerateRequest]


async def _reply(call: Awaitable[_Reply]) -> _Reply:
    try:
        with typed_errors():
            return await call
    except asyncio.CancelledError:
        # grpc.aio raises this for a cancelled call too, which would silently end a task that
        # nobody cancelled.
        task = asyncio.current_task()
        if task is None or task.cancelling():
            raise
        raise _cancelled() from None


def _cancelled() -> TransportError:
    return TransportError("The call was cancelled.", code=grpc.StatusCode.CANCELLED)


def _watched(
    attempts: Attempts[Any, Any, Any], link: _Link, call: grpc.aio.Call
) -> contextlib.AbstractContextManager[None]:
    if not attempts.may_move_on:
        return contextlib.nullcontext()
    return _silence.watched_in_loop(link.channel, attempts.options.affinity, call.cancel)


class AsyncStream:
    """The messages of one request. Closing it, or dropping it, cancels the request."""

    def __init__(
        self, client: "AsyncClient", request: pb.GenerateRequest, options: CallOptions
    ) -> None:
        self.request_id = request.request_id
        self._client = client
        self._closed = asyncio.Event()
        self._was_interrupted = False
        # A request may move to another replica until its first message.
        self._attempts: _Attempts | None = Attempts(client, request, options)
        self._send(self._attempts)

    def _send(self, attempts: _Attempts) -> None:
        self._link = attempts.link()
        self._call = self._link.inference.Generate(attempts.request, **attempts.options.now())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateResponse:
        try:
            if not self._closed.is_set():
                if self._was_interrupted:  # perhaps in a pause, when no call could be cancelled
                    raise _cancelled()
                attempts, self._attempts = self._attempts, None
                message = await (self._read_first(attempts) if attempts else self._read())
                if message is not None:
                    return message
        except asyncio.CancelledError:
            self._was_interrupted = True
            raise
        except TransportError:
            if not self._closed.is_set():  # else another task closed it during the wait
                raise
        raise StopAsyncIteration

    async def _read(self) -> pb.GenerateResponse | None:
        message = await _reply(self._call.read())
        return message if isinstance(message, pb.GenerateResponse) else None

    async def _read_first(self, attempts: _Attempts) -> pb.GenerateResponse | None:
        while True:
            try:
                with _watched(attempts, self._link, self._call):
                    return await self._read()
            except PagewardenError as error:
                if self._closed.is_set():
                    raise
                naps = await self._client._look(attempts.pause_after, error)
            for nap in naps:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(nap):
                        await self._closed.wait()
                        break
            if self._closed.is_set():
                return None
            self._send(attempts)

    def close(self) -> None:
        """Cancels the request if it is still live, and ends the iteration. It does not wait."""
        self._closed.set()
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_call"):  # else the call could not be made
            self.close()


class AsyncClient(BaseClient[grpc.aio.Channel, "InferenceServiceAsyncStub"]):
    """Client, for asyncio. It belongs to the event loop of its first call."""

    def _open(self, route: Route, options: list[tuple[str, int | str]]) -> _Link:
        if self._credentials is None:
            channel = grpc.aio.insecure_channel(route.uri, options)
        else:
            channel = grpc.aio.secure_channel(route.uri, self._credentials, options)
        stub = cast("InferenceServiceAsyncStub", InferenceServiceStub(channel))
        return Link(route, channel, stub)

    def generate(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncStream:
        """Sends a request, given one of `prompt`, `chat` and `prompt_ids`, and returns at once.

        The server's errors, refusals included, are raised while iterating.
        """
        request = generate_request(prompt, options)
        affinity = self._affinity_of(options.get("affinity"), request.chat)
        return AsyncStream(self, request, self._call_options(timeout, affinity))

    async def complete(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        """Like `generate`, but waits for the whole answer."""
        async with self.generate(prompt, timeout=timeout, **options) as stream:
            return gather(stream.request_id, [message async for message in stream])

    async def score(
        self,
        prompt: str | None = None,
        continuations: Sequence[str | Sequence[int]] = (),
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """Says how likely each text, or list of ids, is after `prompt`, `chat` or `prompt_ids`."""
        request = score_request(prompt, continuations, options)
        affinity = self._affinity_of(options.get("affinity"), request.chat)
        return await self._ask_any(lambda link: link.inference.Score, request, timeout, affinity)

    async def quote(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> pb.QuoteResponse:
        """Says what `generate` would cost and how long it would wait, and runs nothing."""
        request = pb.QuoteRequest(request=generate_request(prompt, options))
        affinity = self._affinity_of(options.get("affinity"), request.request.chat)
        return await self._ask_any(lambda link: link.inference.Quote, request, timeout, affinity)

    async def tokenize(
        self,
        prompt: str | None = None,
        *,
        chat: Sequence[ChatMessage] | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """Returns the ids of a prompt or a chat, exactly as `generate` would make them."""
        request = tokenize_request(prompt, chat, options)
        response = await self._ask_any(lambda link: link.inference.Tokenize, request, timeout)
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text of some ids, without control tokens."""
        request = detokenize_request(token_ids)
        response = await self._ask_any(lambda link: link.inference.Detokenize, request, timeout)
        return response.text

    async def spell(self, token_ids: Sequence[int], *, timeout: float | None = None) -> list[bytes]:
        """Returns each token's bytes, which may be part of a character. Control tokens count."""
        request = detokenize_request(token_ids, spell=True)
        response = await self._ask_any(lambda link: link.inference.Detokenize, request, timeout)
        return list(response.spellings)

    async def cancel(
        self, request_id: str, *, tenant: str | None = None, timeout: float | None = None
    ) -> pb.CancelResponse:
        """Ends a request on whichever replica has it, and returns once its pages are settled.

        Only an operator may name the `tenant` whose request it is.
        """
        request = cancel_request(request_id, tenant)
        outcomes = await self._ask_each(lambda link: link.inference.Cancel, request, timeout)
        return _fleet.cancellation(outcomes)

    async def list_requests(
        self, *, tenant: str | None = None, timeout: float | None = None
    ) -> list[pb.LiveRequest]:
        """Returns the live requests of every replica that answers, oldest first.

        A tenant sees its own. An operator sees everyone's, or those of `tenant`.
        """
        first_page, options = listing_request(tenant), self._call_options(timeout)

        async def read_pages(replica: Self) -> list[pb.LiveRequest]:
            request = copy.copy(first_page)
            requests: list[pb.LiveRequest] = []
            while True:
                page = await replica._ask(
                    lambda link: link.inference.ListRequests, request, options
                )
                requests += page.requests
                if not page.next_page_token:
                    return requests
                request.page_token = page.next_page_token

        return _fleet.listing(await self._at_each(read_pages))

    async def cache_stats(self, *, timeout: float | None = None) -> pb.CacheStatsResponse:
        """Returns one replica's page ledger, as it is now."""
        return await self._ask_any(
            lambda link: link.inference.CacheStats, pb.CacheStatsRequest(), timeout
        )

    async def model_info(self, *, timeout: float | None = None) -> pb.ModelInfoResponse:
        """Describes the model, and every limit on a request."""
        return await self._ask_any(
            lambda link: link.inference.ModelInfo, pb.ModelInfoRequest(), timeout
        )

    async def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        """Whether any replica says that it is ready, or with "liveness", that it is alive.

        If none answers, it raises TransportError.
        """
        request = health_pb2.HealthCheckRequest(service=service)
        outcomes = await self._ask_each(
            lambda link: health_pb2_grpc.HealthStub(link.channel).Check, request, timeout
        )
        return _fleet.any_serving(outcomes)

    async def replicas(self) -> dict[str, Self]:
        """A client of each replica alone, healthy or not, by address. They close with this one."""
        return await self._look(lambda: self._each_replica(self._look_up()))

    async def _look(self, find: Callable[..., _Reply], *arguments: object) -> _Reply:
        """Runs something that blocks if there are names to look up."""
        if self._target.has_names:
            return await asyncio.to_thread(find, *arguments)
        return find(*arguments)

    async def _ask_any(
        self, method: "_Method[_Reply]", request: Message, timeout: float | None, affinity: str = ""
    ) -> _Reply:
        return await self._ask(method, request, self._call_options(timeout, affinity))

    async def _ask(
        self, method: "_Method[_Reply]", request: Message, options: CallOptions
    ) -> _Reply:
        attempts = Attempts(self, request, options)
        while True:
            link = attempts.link()  # held, since its channel closes with it
            try:
                call = method(link)(attempts.request, **options.now())
                with _watched(attempts, link, call):
                    return await _reply(call)
            except PagewardenError as error:
                for nap in await self._look(attempts.pause_after, error):
                    await asyncio.sleep(nap)

    async def _ask_each(
        self, method: "_Method[_Reply]", request: Message, timeout: float | None
    ) -> list[_Reply | PagewardenError]:
        options = self._call_options(timeout)
        return await self._at_each(lambda replica: replica._ask(method, request, options))

    async def _at_each(
        self, ask: Callable[[Self], Awaitable[_Reply]]
    ) -> list[_Reply | PagewardenError]:
        async def outcome(replica: Self) -> _Reply | PagewardenError:
            try:
                return await ask(replica)
            except PagewardenError as error:
                return error

        return await asyncio.gather(*map(outcome, (await self.replicas()).values()))

    async def close(self) -> None:
        """Closes every connection. Calls in progress fail with TransportError."""
        for channel in self._channels_to_close():
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
