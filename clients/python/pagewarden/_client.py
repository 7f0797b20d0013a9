"""The blocking client."""

from collections.abc import Mapping, Sequence
from typing import Self, Unpack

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


class Stream:
    """The messages of one request. Closing it, or dropping it, cancels the request."""

    def __init__(self, request_id: str, call: "grpc._CallIterator[pb.GenerateResponse]") -> None:
        self.request_id = request_id
        self._call = call
        self._closed = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.GenerateResponse:
        try:
            if not self._closed:
                with typed_errors():
                    return next(self._call)
        except TransportError:
            if not self._closed:  # else another thread closed it during the wait
                raise
        raise StopIteration

    def close(self) -> None:
        """Cancels the request if it is still live, and ends the iteration."""
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()


class Client:
    """A connection to a server, opened by the first call. Threads may share it.

    Every `timeout` is in seconds and covers the whole call. A failed call raises a PagewardenError.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None
    ) -> None:
        self._headers = () if api_key is None else (authorization(api_key),)
        self._credentials = None if tls is None else channel_credentials(tls)
        self._channel = (
            grpc.insecure_channel(address, CHANNEL_OPTIONS)
            if self._credentials is None
            else grpc.secure_channel(address, self._credentials, CHANNEL_OPTIONS)
        )
        self._inference = InferenceServiceStub(self._channel)
        self._health = health_pb2_grpc.HealthStub(self._channel)

    def generate(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Stream:
        """Sends a request, given one of `prompt`, `chat` and `prompt_ids`, and returns at once.

        The server's errors, refusals included, are raised while iterating.
        """
        request = generate_request(prompt, options)
        with typed_errors():
            call = self._inference.Generate(
                request, timeout=rpc_timeout(timeout), metadata=self._headers
            )
        return Stream(request.request_id, call)

    def complete(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Completion:
        """Like `generate`, but waits for the whole answer."""
        with self.generate(prompt, timeout=timeout, **options) as stream:
            return gather(stream.request_id, stream)

    def quote(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> pb.QuoteResponse:
        """Says what `generate` would cost and how long it would wait, and runs nothing."""
        request = pb.QuoteRequest(request=generate_request(prompt, options))
        with typed_errors():
            response = self._inference.Quote(
                request, timeout=rpc_timeout(timeout), metadata=self._headers
            )
        return response

    def tokenize(
        self,
        prompt: str | None = None,
        *,
        chat: Sequence[Mapping[str, str]] | None = None,
        timeout: float | None = None,
    ) -> list[int]:
        """Returns the ids of a prompt or a chat, exactly as `generate` would make them."""
        request = tokenize_request(prompt, chat)
        with typed_errors():
            response = self._inference.Tokenize(
                request, timeout=rpc_timeout(timeout), metadata=self._headers
            )
        return list(response.token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text of some ids, without control tokens."""
        request = detokenize_request(token_ids)
        with typed_errors():
            response = self._inference.Detokenize(
                request, timeout=rpc_timeout(timeout), metadata=self._headers
            )
        return response.text

    def cancel(self, request_id: str, *, timeout: float | None = None) -> pb.CancelResponse:
        """Ends any caller's request, and returns once its pages are settled."""
        request = cancel_request(request_id)
        with typed_errors():
            return self._inference.Cancel(
                request, timeout=rpc_timeout(timeout), metadata=self._headers
            )

    def cache_stats(self, *, timeout: float | None = None) -> pb.CacheStatsResponse:
        """Returns the page ledger, as it is now."""
        with typed_errors():
            return self._inference.CacheStats(
                pb.CacheStatsRequest(), timeout=rpc_timeout(timeout), metadata=self._headers
            )

    def model_info(self, *, timeout: float | None = None) -> pb.ModelInfoResponse:
        """Describes the model, and every limit on a request."""
        with typed_errors():
            return self._inference.ModelInfo(
                pb.ModelInfoRequest(), timeout=rpc_timeout(timeout), metadata=self._headers
            )

    def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        """Whether the server says that it is ready, or with "liveness", that it is alive.

        A server that does not answer raises TransportError.
        """
        request = health_pb2.HealthCheckRequest(service=service)
        with typed_errors():
            response = self._health.Check(
                request, timeout=rpc_timeout(timeout), metadata=self._headers
            )
        return bool(response.status == health_pb2.HealthCheckResponse.SERVING)

    def close(self) -> None:
        """Closes the connection. Calls in progress fail with TransportError."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
