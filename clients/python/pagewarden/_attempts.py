"""Decides where and when a refused call is sent again.

gRPC's own retries are off. With them, a stream of grpcio 1.86 waits for ever, past its deadline,
if one attempt reached a server and the last finds none to connect to.
"""

import random
import re
from typing import Generic, TypeVar

import grpc
from google.protobuf.message import Message

from pagewarden._base import BaseClient, Link
from pagewarden._fleet import is_gone
from pagewarden._transport import SERVICE_CONFIG, CallOptions
from pagewarden.errors import CacheBusyError, DeadlineExceededError, PagewardenError, TransportError
from pagewarden.v1 import inference_pb2 as pb

_POLICY = SERVICE_CONFIG["methodConfig"][0]["retryPolicy"]
# Servers renew their connections. These are gRPC's words, and its only sign, for a call that was
# put on one just as it closed, and so never arrived.
_UNSENT = re.compile("GOAWAY received; Error code: 0;|^Transport closed$")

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
        self._unsent = self._balanced = 0
        self._has_begun = False
        self._refusals: list[PagewardenError] = []  # the last balanced one, then each replica's
        self._unasked: list[BaseClient[_Channel, _Stub]] = []

    def link(self) -> Link[_Channel, _Stub]:
        """The link of the attempt that starts now."""
        if self._has_begun and self._client._closed.is_set():
            raise TransportError("The client was closed.", code=grpc.StatusCode.CANCELLED)
        if self._has_begun and not self.options.seconds_left():  # gRPC might still send it
            raise DeadlineExceededError("Deadline Exceeded", code=grpc.StatusCode.DEADLINE_EXCEEDED)
        self._has_begun = True
        link = self._recipient._link()
        self._route = link.route
        return link

    def pause_after(self, refusal: PagewardenError) -> float:
        """The seconds until the next attempt. Raises if there is none. Blocks for a lookup."""
        # Not by code: gRPC's own RESOURCE_EXHAUSTED means an oversize message, which none accepts.
        if not (isinstance(refusal, CacheBusyError) or is_gone(refusal)):
            raise refusal
        if self._client._closed.is_set():
            return 0.0  # link() says so
        if isinstance(refusal, TransportError) and _UNSENT.search(refusal.message):
            self._unsent += 1
            if self._unsent < _POLICY["maxAttempts"]:
                return 0.0
        if self._refusals:
            self._recipient._note_refusal(refusal)
        else:
            self._balanced += 1
            if self._retries() and self._balanced < _POLICY["maxAttempts"]:
                return min(refusal._pushback or self._backoff(), self.options.seconds_left())
            self.request = _last_offer(self.request, refusal)
            self._unasked = self._client._others_to_ask(self._route)
        # A traceback that is kept here would keep a dropped stream running.
        self._refusals.append(refusal.with_traceback(None))
        if not self._unasked:
            # A server's own reason says more than gRPC's report that no replica is healthy.
            raise next((each for each in self._refusals if each.reason), self._refusals[0])
        self._recipient = self._unasked.pop()
        return 0.0

    def _retries(self) -> bool:
        asked = self._client._retries
        return self._route.is_fleet if asked is None else bool(asked)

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
