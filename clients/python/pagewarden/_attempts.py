"""Decides where and when a refused call is sent again.

gRPC's own retries are off. With them, a stream of grpcio 1.86 waits for ever, past its deadline,
if one attempt reached a server and the last finds none to connect to.
"""

import random
from typing import Generic, TypeVar

import grpc
from google.protobuf.message import Message

from pagewarden._base import BaseClient, Link
from pagewarden._fleet import is_gone
from pagewarden._transport import SERVICE_CONFIG, CallOptions
from pagewarden.errors import CacheBusyError, PagewardenError, TransportError
from pagewarden.v1 import inference_pb2 as pb

_POLICY = SERVICE_CONFIG["methodConfig"][0]["retryPolicy"]

_Channel = TypeVar("_Channel")
_Stub = TypeVar("_Stub")
_Request = TypeVar("_Request", bound=Message)


class Attempts(Generic[_Channel, _Stub, _Request]):
    """One call's attempts: first where gRPC's balancing sends them, and then at each replica.

    round_robin does not remember who refused, and concurrent calls share its rotation, so all the
    balanced attempts can land on the one full replica.
    """

    def __init__(
        self, client: BaseClient[_Channel, _Stub], request: _Request, options: CallOptions
    ) -> None:
        self.request = request
        self.options = options
        self._client = self._recipient = client
        self._balanced = 0
        self._unasked: list[BaseClient[_Channel, _Stub]] = []
        self._most_telling: PagewardenError | None = None  # None while attempts are balanced

    def link(self) -> Link[_Channel, _Stub]:
        """The link of the attempt that starts now."""
        if self._balanced and self._client._closed.is_set():
            raise TransportError("The client was closed.", code=grpc.StatusCode.CANCELLED)
        self._link = self._recipient._link()
        return self._link

    def pause_after(self, refusal: PagewardenError) -> float:
        """The seconds until the next attempt. Raises if there is none. Blocks for a lookup."""
        # Not by code: gRPC's own RESOURCE_EXHAUSTED means an oversize message, which none accepts.
        may_pass = isinstance(refusal, CacheBusyError) or is_gone(refusal)
        if not may_pass or self._client._closed.is_set():
            raise refusal
        if self._most_telling is None:
            self._balanced += 1
            if self._balanced < self._most_balanced(refusal):
                return min(refusal._pushback or self._backoff(), self.options.seconds_left())
            self.request = _last_offer(self.request, refusal)
            self._unasked = self._client._others_to_ask(self._link.route)
        else:
            self._recipient._note_refusal(refusal)
        # A server's own reason says more than gRPC's report that no replica is healthy.
        if self._most_telling is None or (refusal.reason and not self._most_telling.reason):
            self._most_telling = refusal.with_traceback(None)  # which would keep a dropped stream
        if not self._unasked:
            raise self._most_telling
        self._recipient = self._unasked.pop()
        return 0.0

    def _most_balanced(self, refusal: PagewardenError) -> int:
        retries = self._client._retries
        if self._link.route.is_fleet if retries is None else retries:
            return int(_POLICY["maxAttempts"])
        # Servers renew their connections, and a call can be put on one just as it closes.
        return 2 if isinstance(refusal, TransportError) else 1

    def _backoff(self) -> float:
        first, most = (float(_POLICY[key].rstrip("s")) for key in ("initialBackoff", "maxBackoff"))
        growth = float(_POLICY["backoffMultiplier"]) ** (self._balanced - 1)
        return min(first * growth, most) * random.uniform(0.8, 1.2)


def _last_offer(request: _Request, refusal: PagewardenError) -> _Request:
    """What each replica is sent in turn. A request that has had its wait does not wait again."""
    offer = type(request)()
    offer.CopyFrom(request)
    if isinstance(refusal, CacheBusyError) and isinstance(
        offer, pb.GenerateRequest | pb.ScoreRequest
    ):
        offer.max_queue_time.FromSeconds(0)
    return offer
