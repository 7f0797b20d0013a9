"""The blocking client."""

import copy
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypeAlias, TypeVar, Unpack

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pagewarden import _at_exit, _fleet, _silence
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

_Reply = TypeVar("_Reply")
_Link: TypeAlias = Link[grpc.Channel, InferenceServiceStub]
_Method: TypeAlias = "Callable[[_Link], grpc.UnaryUnaryMultiCallable[Any, _Reply]]"
_Attempts: TypeAlias = Attempts[grpc.Channel, InferenceServiceStub, pb.GenerateRequest]


class Stream:
    """The messages of one request. Closing it, or dropping it, cancels the request."""

    def __init__(self, client: "Client", request: pb.GenerateRequest, options: CallOptions) -> None:
        self.request_id = request.request_id
        self._closed = threading.Event()
        # A request may move to another replica until its first message.
        self._attempts: _Attempts | None = Attempts(client, request, options)
        self._send(self._attempts)

    def _send(self, attempts: _Attempts) -> None:
        self._link = attempts.link()
        with typed_errors():
            self._call = self._link.inference.Generate(attempts.request, **attempts.options.now())
        _at_exit.calls.add(self._call)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> pb.GenerateResponse:
        try:
            if not self._closed.is_set():
                attempts, self._attempts = self._attempts, None
                message = self._read_first(attempts) if attempts else self._read()
                if message is not None:
                    return message
        except TransportError:
            if not self._closed.is_set():  # else another thread closed it during the wait
                raise
        raise StopIteration

    def _read(self) -> pb.GenerateResponse | None:
        with typed_errors():
            return next(self._call, None)

    def _read_first(self, attempts: _Attempts) -> pb.GenerateResponse | None:
        while True:
            try:
                if not attempts.may_move_on:
                    return self._read()
                with _silence.watched(
                    self._link.channel, attempts.options.affinity, self._call.cancel
                ):
                    return self._read()
            except PagewardenError as error:
                if self._closed.is_set():
                    raise
                naps = attempts.pause_after(error)
            if any(map(self._closed.wait, naps)) or self._closed.is_set():
                return None
            self._send(attempts)
            if self._closed.is_set():  # close() saw only the call before this one
                self._call.cancel()

    def close(self) -> None:
        """Cancels the request if it is still live, and ends the iteration."""
        self._closed.set()
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        # Without a `_call`, none could be made. For the rest, see _at_exit.py.
        if hasattr(self, "_call") and not sys.is_finalizing():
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
        request = generate_request(prompt, options)
        affinity = self._affinity_of(options.get("affinity"), request.chat)
        return Stream(self, request, self._call_options(timeout, affinity))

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
        affinity = self._affinity_of(options.get("affinity"), request.chat)
        return self._ask_any(lambda link: link.inference.Score, request, timeout, affinity)

    def quote(
        self,
        prompt: str | None = None,
        *,
        timeout: float | None = None,
        **options: Unpack[GenerateOptions],
    ) -> pb.QuoteResponse:
        """Says what `generate` would cost and how long it would wait, and runs nothing."""
        request = pb.QuoteRequest(request=generate_request(prompt, options))
        affinity = self._affinity_of(options.get("affinity"), request.request.chat)
        return self._ask_any(lambda link: link.inference.Quote, request, timeout, affinity)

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
        return list(self._ask_any(lambda link: link.inference.Tokenize, request, timeout).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, timeout: float | None = None) -> str:
        """Returns the text of some ids, without control tokens."""
        request = detokenize_request(token_ids)
        return self._ask_any(lambda link: link.inference.Detokenize, request, timeout).text

    def spell(self, token_ids: Sequence[int], *, timeout: float | None = None) -> list[bytes]:
        """Returns each token's bytes, which may be part of a character. Control tokens count."""
        request = detokenize_request(token_ids, spell=True)
        return list(
            self._ask_any(lambda link: link.inference.Detokenize, request, timeout).spellings
        )

    def cancel(
        self, request_id: str, *, tenant: str | None = None, timeout: float | None = None
    ) -> pb.CancelResponse:
        """Ends a request on whichever replica has it, and returns once its pages are settled.

        Only an operator may name the `tenant` whose request it is.
        """
        request = cancel_request(request_id, tenant)
        outcomes = self._ask_each(lambda link: link.inference.Cancel, request, timeout)
        return _fleet.cancellation(outcomes)

    def list_requests(
        self, *, tenant: str | None = None, timeout: float | None = None
    ) -> list[pb.LiveRequest]:
        """Returns the live requests of every replica that answers, oldest first.

        A tenant sees its own. An operator sees everyone's, or those of `tenant`.
        """
        first_page, options = listing_request(tenant), self._call_options(timeout)

        def read_pages(replica: Self) -> list[pb.LiveRequest]:
            request = copy.copy(first_page)
            requests: list[pb.LiveRequest] = []
            while True:
                page = replica._ask(lambda link: link.inference.ListRequests, request, options)
                requests += page.requests
                if not page.next_page_token:
                    return requests
                request.page_token = page.next_page_token

        return _fleet.listing(self._at_each(read_pages))

    def cache_stats(self, *, timeout: float | None = None) -> pb.CacheStatsResponse:
        """Returns one replica's page ledger, as it is now."""
        return self._ask_any(
            lambda link: link.inference.CacheStats, pb.CacheStatsRequest(), timeout
        )

    def model_info(self, *, timeout: float | None = None) -> pb.ModelInfoResponse:
        """Describes the model, and every limit on a request."""
        return self._ask_any(lambda link: link.inference.ModelInfo, pb.ModelInfoRequest(), timeout)

    def health(self, service: str = "", *, timeout: float | None = None) -> bool:
        """Whether any replica says that it is ready, or with "liveness", that it is alive.

        If none answers, it raises TransportError.
        """
        request = health_pb2.HealthCheckRequest(service=service)
        outcomes = self._ask_each(
            lambda link: health_pb2_grpc.HealthStub(link.channel).Check, request, timeout
        )
        return _fleet.any_serving(outcomes)

    def replicas(self) -> dict[str, Self]:
        """A client of each replica alone, healthy or not, by address. They close with this one."""
        return self._each_replica(self._look_up())

    def _ask_any(
        self, method: "_Method[_Reply]", request: Message, timeout: float | None, affinity: str = ""
    ) -> _Reply:
        return self._ask(method, request, self._call_options(timeout, affinity))

    def _ask(self, method: "_Method[_Reply]", request: Message, options: CallOptions) -> _Reply:
        attempts = Attempts(self, request, options)
        while True:
            link = attempts.link()
            try:
                with typed_errors():
                    if not attempts.may_move_on:
                        return method(link)(attempts.request, **options.now())
                    call = method(link).future(attempts.request, **options.now())
                    try:
                        with _silence.watched(link.channel, options.affinity, call.cancel):
                            return call.result()
                    finally:
                        call.cancel()  # if Ctrl-C ended the wait
            except PagewardenError as error:
                for nap in attempts.pause_after(error):
                    self._closed.wait(nap)

    def _ask_each(
        self, method: "_Method[_Reply]", request: Message, timeout: float | None
    ) -> list[_Reply | PagewardenError]:
        options = self._call_options(timeout)
        return self._at_each(lambda replica: replica._ask(method, request, options))

    def _at_each(self, ask: Callable[[Self], _Reply]) -> list[_Reply | PagewardenError]:
        def outcome(replica: Self) -> _Reply | PagewardenError:
            try:
                return ask(replica)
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
