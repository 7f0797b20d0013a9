"""The blocking client."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeAlias, TypeVar, Unpack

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

_Reply = TypeVar("_Reply")
_Link: TypeAlias = Link[grpc.Channel, InferenceServiceStub]


class Stream:
    """The messages of one request. Closing it, or dropping it, cancels the request."""

    def __init__(self, client: "Client", request: pb.GenerateRequest, options: CallOptions) -> None:
        self.request_id = request.request_id
        self._client = client
        self._request = request
        self._options = options
        self._may_move = True  # to another replica, until its first message
        self._closed = False
        self._send(client, request)

    def _send(self, client: "Client", request: pb.GenerateRequest) -> None:
        self._link = client._link()
        with typed_errors():
            self._call = self._link.inference.Generate(request, **self._options.now())

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.GenerateResponse:
        try:
            if not self._closed:
                message = self._read_first() if self._may_move else self._read()
                if message is not None:
                    return message
        except TransportError:
            if not self._closed:  # else another thread closed it during the wait
                raise
        raise StopIteration

    def _read(self) -> pb.GenerateResponse | None:
        with typed_errors():
            return next(self._call, None)

    def _read_first(self) -> pb.GenerateResponse | None:
        self._may_move = False
        try:
            return self._read()
        except PagewardenError as error:
            if self._closed or not _fleet.another_may_accept(error):
                raise
            return self._offer_to_each(error)

    def _offer_to_each(self, refusal: PagewardenError) -> pb.GenerateResponse | None:
        offer = _fleet.last_offer(self._request, refusal)
        refusals = [refusal]
        for replica in self._client._others_to_ask(self._link.route):
            try:
                self._send(replica, offer)
                if self._closed:  # close() saw only the call before this one
                    self._call.cancel()
                    return None
                return self._read()
            except PagewardenError as error:
                if self._closed or not _fleet.another_may_accept(error):
                    raise
                replica._note_refusal(error)
                refusals.append(error)
        raise _fleet.most_telling(refusals)

    def close(self) -> None:
        """Cancels the request if it is still live, and ends the iteration."""
        self._closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_call"):  # else the call could not be made
            self.close()


class Client(BaseClient[grpc.Channel, InferenceServiceStub]):
    """A connection to a server or its replicas, opened by the first call. Threads may share it.

    Every `timeout` is in seconds and covers the whole call. A failed call raises a PagewardenError.
    """

    def _open(self, route: Route, options: list[tuple[str, int | str]]) -> _Link:
        if self._credentials is None:
            channel = grpc.insecure_channel(route.uri, options)
        else:
            channel = grpc.secure_channel(route.uri, self._credentials, options)
        return Link(route, channel, InferenceServiceStub(channel))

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
        return Stream(self, generate_request(prompt, options), self._call_options(timeout))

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

    def score(
        self,
        prompt: str | None = None,
        continuations: Sequence[str | Sequence[int]] = (),
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """Says how likely each text, or list of ids, is after `prompt`, `chat` or `prompt_ids`."""
        request = score_request(prompt, continuations, options)
        return self._ask_any(lambda stub: stub.Score, request, timeout)

    def quote(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> pb.QuoteResponse:
        """Says what `generate` would cost and how long it would wait, and runs nothing."""
        request = pb.QuoteRequest(request=generate_request(prompt, options))
        return self._ask_any(lambda stub: stub.Quote, request, timeout)

    def tokenize(
        self,
        prompt: str | None = None,
        *,
        chat: Sequence[ChatMessage] | None = None,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        """Returns the ids of a prompt or a chat, exactly as `generate` would make them."""
        request = tokenize_request(prompt, chat, options)
        return list(self._ask_any(lambda stub: stub.Tokenize, request, timeout).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text of some ids, without control tokens."""
        request = detokenize_request(token_ids)
        return self._ask_any(lambda stub: stub.Detokenize, request, timeout).text

    def spell(self, token_ids: Sequence[int], *, timeout: float | None = None) -> list[bytes]:
        """Returns each token's bytes, which may be part of a character. Control tokens count."""
        request = detokenize_request(token_ids, spell=True)
        return list(self._ask_any(lambda stub: stub.Detokenize, request, timeout).spellings)

    def cancel(self, request_id: str, *, timeout: float | None = None) -> pb.CancelResponse:
        """Ends a request on whichever replica has it, and returns once its pages are settled."""
        request, options = cancel_request(request_id), self._call_options(timeout)
        outcomes = self._ask_each(lambda link: link.inference.Cancel(request, **options.now()))
        return _fleet.cancellation(outcomes)

    def cache_stats(self, *, timeout: float | None = None) -> pb.CacheStatsResponse:
        """Returns one replica's page ledger, as it is now."""
        return self._ask_any(lambda stub: stub.CacheStats, pb.CacheStatsRequest(), timeout)

    def model_info(self, *, timeout: float | None = None) -> pb.ModelInfoResponse:
        """Describes the model, and every limit on a request."""
        return self._ask_any(lambda stub: stub.ModelInfo, pb.ModelInfoRequest(), timeout)

    def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        """Whether any replica says that it is ready, or with "liveness", that it is alive.

        If none answers, it raises TransportError.
        """
        request = health_pb2.HealthCheckRequest(service=service)
        options = self._call_options(timeout)

        def serving(link: _Link) -> bool:
            response = health_pb2_grpc.HealthStub(link.channel).Check(request, **options.now())
            return bool(response.status == health_pb2.HealthCheckResponse.SERVING)

        return _fleet.any_serving(self._ask_each(serving))

    def replicas(self) -> dict[str, Self]:
        """A client of each replica alone, healthy or not, by address. They close with this one."""
        return self._each_replica(self._look_up())

    def _ask_any(
        self,
        method: Callable[[InferenceServiceStub], Callable[..., _Reply]],
        request: Message,
        timeout: float | None,
    ) -> _Reply:
        options, link = self._call_options(timeout), self._link()

        def ask(link: _Link) -> _Reply:
            with typed_errors():
                return method(link.inference)(request, **options.now())

        try:
            return ask(link)
        except PagewardenError as error:
            if not _fleet.another_may_accept(error):
                raise
            request, refusals = _fleet.last_offer(request, error), [error]
        for replica in self._others_to_ask(link.route):
            try:
                return ask(replica._link())
            except PagewardenError as error:
                if not _fleet.another_may_accept(error):
                    raise
                replica._note_refusal(error)
                refusals.append(error)
        raise _fleet.most_telling(refusals)

    def _ask_each(self, ask: Callable[[_Link], _Reply]) -> list[_Reply | PagewardenError]:
        def outcome(replica: Self) -> _Reply | PagewardenError:
            try:
                with typed_errors():
                    return ask(replica._link())
            except PagewardenError as error:
                return error

        replicas = self.replicas().values()
        if len(replicas) == 1:
            return [outcome(*replicas)]
        threads = ThreadPoolExecutor(len(replicas))
        try:
            return list(threads.map(outcome, replicas))
        finally:
            threads.shutdown(wait=False)  # Ctrl-C must not wait for a silent replica

    def close(self) -> None:
        """Closes every connection. Calls in progress fail with TransportError."""
        for channel in self._channels_to_close():
            channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
