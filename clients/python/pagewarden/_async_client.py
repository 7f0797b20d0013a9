"""The asyncio client."""

# A timeout is a gRPC deadline, which the server sees, so asyncio.timeout cannot stand in for it.
# ruff: noqa: ASYNC109

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Self, TypeAlias, TypeVar, Unpack, cast

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pagewarden import _fleet
from pagewarden._base import BaseClient, Link
from pagewarden._completion import Completion, gather
from pagewarden._request import (
    ChatOptions,
    GenerateOptions,
    ScoreOptions,
    cancel_request,
    detokenize_request,
    generate_request,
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
        raise TransportError("The call was cancelled.", code=grpc.StatusCode.CANCELLED) from None


class AsyncStream:
    """The messages of one request. Closing it, or dropping it, cancels the request."""

    def __init__(
        self, client: "AsyncClient", request: pb.GenerateRequest, options: CallOptions
    ) -> None:
        self.request_id = request.request_id
        self._client = client
        self._request = request
        self._options = options
        self._may_move = True  # to another replica, until its first message
        self._closed = False
        self._send(client, request)

    def _send(self, client: "AsyncClient", request: pb.GenerateRequest) -> None:
        self._link = client._link()
        self._call = self._link.inference.Generate(request, **self._options.now())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateResponse:
        try:
            if not self._closed:
                message = await (self._read_first() if self._may_move else self._read())
                if message is not None:
                    return message
        except TransportError:
            if not self._closed:  # else another task closed it during the wait
                raise
        raise StopAsyncIteration

    async def _read(self) -> pb.GenerateResponse | None:
        message = await _reply(self._call.read())
        return message if isinstance(message, pb.GenerateResponse) else None

    async def _read_first(self) -> pb.GenerateResponse | None:
        self._may_move = False
        try:
            return await self._read()
        except PagewardenError as error:
            if self._closed or not _fleet.another_may_accept(error):
                raise
            return await self._offer_to_each(error)

    async def _offer_to_each(self, refusal: PagewardenError) -> pb.GenerateResponse | None:
        offer = _fleet.last_offer(self._request, refusal)
        refusals = [refusal]
        for replica in await self._client._look(self._client._others_to_ask, self._link.route):
            try:
                self._send(replica, offer)
                if self._closed:  # close() saw only the call before this one
                    self._call.cancel()
                    return None
                return await self._read()
            except PagewardenError as error:
                if self._closed or not _fleet.another_may_accept(error):
                    raise
                replica._note_refusal(error)
                refusals.append(error)
        raise _fleet.most_telling(refusals)

    def close(self) -> None:
        """Cancels the request if it is still live, and ends the iteration. It does not wait."""
        self._closed = True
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
        return AsyncStream(self, generate_request(prompt, options), self._call_options(timeout))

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
        return await self._ask_any(lambda stub: stub.Score, request, timeout)

    async def quote(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> pb.QuoteResponse:
        """Says what `generate` would cost and how long it would wait, and runs nothing."""
        request = pb.QuoteRequest(request=generate_request(prompt, options))
        return await self._ask_any(lambda stub: stub.Quote, request, timeout)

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
        response = await self._ask_any(lambda stub: stub.Tokenize, request, timeout)
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text of some ids, without control tokens."""
        request = detokenize_request(token_ids)
        response = await self._ask_any(lambda stub: stub.Detokenize, request, timeout)
        return response.text

    async def spell(self, token_ids: Sequence[int], *, timeout: float | None = None) -> list[bytes]:
        """Returns each token's bytes, which may be part of a character. Control tokens count."""
        request = detokenize_request(token_ids, spell=True)
        response = await self._ask_any(lambda stub: stub.Detokenize, request, timeout)
        return list(response.spellings)

    async def cancel(self, request_id: str, *, timeout: float | None = None) -> pb.CancelResponse:
        """Ends a request on whichever replica has it, and returns once its pages are settled."""
        request, options = cancel_request(request_id), self._call_options(timeout)
        outcomes = await self._ask_each(
            lambda link: _reply(link.inference.Cancel(request, **options.now()))
        )
        return _fleet.cancellation(outcomes)

    async def cache_stats(self, *, timeout: float | None = None) -> pb.CacheStatsResponse:
        """Returns one replica's page ledger, as it is now."""
        return await self._ask_any(lambda stub: stub.CacheStats, pb.CacheStatsRequest(), timeout)

    async def model_info(self, *, timeout: float | None = None) -> pb.ModelInfoResponse:
        """Describes the model, and every limit on a request."""
        return await self._ask_any(lambda stub: stub.ModelInfo, pb.ModelInfoRequest(), timeout)

    async def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        """Whether any replica says that it is ready, or with "liveness", that it is alive.

        If none answers, it raises TransportError.
        """
        request = health_pb2.HealthCheckRequest(service=service)
        options = self._call_options(timeout)

        async def serving(link: _Link) -> bool:
            stub = health_pb2_grpc.HealthStub(link.channel)
            response = await _reply(stub.Check(request, **options.now()))
            return bool(response.status == health_pb2.HealthCheckResponse.SERVING)

        return _fleet.any_serving(await self._ask_each(serving))

    async def replicas(self) -> dict[str, Self]:
        """A client of each replica alone, healthy or not, by address. They close with this one."""
        return await self._look(lambda: self._each_replica(self._look_up()))

    async def _look(self, find: Callable[..., _Reply], *arguments: object) -> _Reply:
        """Runs something that blocks if there are names to look up."""
        if self._target.has_names:
            return await asyncio.to_thread(find, *arguments)
        return find(*arguments)

    async def _ask_any(
        self,
        method: Callable[["InferenceServiceAsyncStub"], Callable[..., Awaitable[_Reply]]],
        request: Message,
        timeout: float | None,
    ) -> _Reply:
        options, link = self._call_options(timeout), self._link()

        async def ask(link: _Link) -> _Reply:
            return await _reply(method(link.inference)(request, **options.now()))

        try:
            return await ask(link)
        except PagewardenError as error:
            if not _fleet.another_may_accept(error):
                raise
            request, refusals = _fleet.last_offer(request, error), [error]
        for replica in await self._look(self._others_to_ask, link.route):
            try:
                return await ask(replica._link())
            except PagewardenError as error:
                if not _fleet.another_may_accept(error):
                    raise
                replica._note_refusal(error)
                refusals.append(error)
        raise _fleet.most_telling(refusals)

    async def _ask_each(
        self, ask: Callable[[_Link], Awaitable[_Reply]]
    ) -> list[_Reply | PagewardenError]:
        async def outcome(replica: Self) -> _Reply | PagewardenError:
            try:
                return await ask(replica._link())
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
