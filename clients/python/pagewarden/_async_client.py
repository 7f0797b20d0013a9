"""The asyncio client."""

# A timeout is a gRPC deadline, which the server sees, so asyncio.timeout cannot stand in for it.
# ruff: noqa: ASYNC109

import asyncio
from collections.abc import Awaitable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack, cast

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pagewarden._access import Tls, authorization, channel_credentials
from pagewarden._completion import Completion, gather
from pagewarden._request import (
    GenerateOptions,
    cancel_request,
    detokenize_request,
    generate_request,
    tokenize_request,
)
from pagewarden._transport import CHANNEL_OPTIONS, DEFAULT_ADDRESS, rpc_timeout, typed_errors
from pagewarden.errors import TransportError
from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceStub

if TYPE_CHECKING:
    from pagewarden.v1.inference_pb2_grpc import InferenceServiceAsyncStub

_Reply = TypeVar("_Reply")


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
        self, request_id: str, call: "grpc.aio.UnaryStreamCall[Any, pb.GenerateResponse]"
    ) -> None:
        self.request_id = request_id
        self._call = call
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateResponse:
        try:
            if not self._closed:
                message = await _reply(self._call.read())
                if isinstance(message, pb.GenerateResponse):  # else the end of the stream
                    return message
        except TransportError:
            if not self._closed:  # else another task closed it during the wait
                raise
        raise StopAsyncIteration

    def close(self) -> None:
        """Cancels the request if it is still live, and ends the iteration. It does not wait."""
        self._closed = True
        self._call.cancel()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class AsyncClient:
    """Client, for asyncio. It belongs to the event loop of its first call."""

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None
    ) -> None:
        self._headers = () if api_key is None else (authorization(api_key),)
        self._credentials = None if tls is None else channel_credentials(tls)
        self._address = address

    @cached_property
    def _channel(self) -> grpc.aio.Channel:
        # A channel binds to the current loop, and there may be none when the client is made.
        if self._credentials is not None:
            return grpc.aio.secure_channel(self._address, self._credentials, CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(self._address, CHANNEL_OPTIONS)

    @cached_property
    def _inference(self) -> "InferenceServiceAsyncStub":
        return cast("InferenceServiceAsyncStub", InferenceServiceStub(self._channel))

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
        call = self._inference.Generate(
            request, timeout=rpc_timeout(timeout), metadata=self._headers
        )
        return AsyncStream(request.request_id, call)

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

    async def quote(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> pb.QuoteResponse:
        """Says what `generate` would cost and how long it would wait, and runs nothing."""
        request = pb.QuoteRequest(request=generate_request(prompt, options))
        response = await _reply(
            self._inference.Quote(request, timeout=rpc_timeout(timeout), metadata=self._headers)
        )
        return response

    async def tokenize(
        self,
        prompt: str | None = None,
        *,
        chat: Sequence[Mapping[str, str]] | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """Returns the ids of a prompt or a chat, exactly as `generate` would make them."""
        request = tokenize_request(prompt, chat)
        response = await _reply(
            self._inference.Tokenize(request, timeout=rpc_timeout(timeout), metadata=self._headers)
        )
        return list(response.token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text of some ids, without control tokens."""
        request = detokenize_request(token_ids)
        response = await _reply(
            self._inference.Detokenize(
                request, timeout=rpc_timeout(timeout), metadata=self._headers
            )
        )
        return response.text

    async def cancel(self, request_id: str, *, timeout: float | None = None) -> pb.CancelResponse:
        """Ends any caller's request, and returns once its pages are settled."""
        request = cancel_request(request_id)
        return await _reply(
            self._inference.Cancel(request, timeout=rpc_timeout(timeout), metadata=self._headers)
        )

    async def cache_stats(self, *, timeout: float | None = None) -> pb.CacheStatsResponse:
        """Returns the page ledger, as it is now."""
        request = pb.CacheStatsRequest()
        return await _reply(
            self._inference.CacheStats(
                request, timeout=rpc_timeout(timeout), metadata=self._headers
            )
        )

    async def model_info(self, *, timeout: float | None = None) -> pb.ModelInfoResponse:
        """Describes the model, and every limit on a request."""
        request = pb.ModelInfoRequest()
        return await _reply(
            self._inference.ModelInfo(request, timeout=rpc_timeout(timeout), metadata=self._headers)
        )

    async def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        """Whether the server says that it is ready, or with "liveness", that it is alive.

        A server that does not answer raises TransportError.
        """
        stub = health_pb2_grpc.HealthStub(self._channel)
        request = health_pb2.HealthCheckRequest(service=service)
        response = await _reply(
            stub.Check(request, timeout=rpc_timeout(timeout), metadata=self._headers)
        )
        return bool(response.status == health_pb2.HealthCheckResponse.SERVING)

    async def close(self) -> None:
        """Closes the connection. Calls in progress fail with TransportError."""
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
