"""Decides where and when a refused call is sent again.

gRPC's own retries are off. With them, a stream of grpcio 1.86 waits for ever, past its deadline,
if one attempt reached a server and the last finds none to connect to.
"""

import copy
import random
import re
import time
from collections.abc import Iterator
from typing import Generic, TypeVar

import grpc
from google.protobuf.message import Message
from grpc_health.v1.health_pb2 import HealthCheckRequest

from pagewarden import _affinity
from pagewarden._base import BaseClient, Link
from pagewarden._fleet import is_gone
from pagewarden._transport import SERVICE_CONFIG, CallOptions
from pagewarden.errors import CacheBusyError, DeadlineExceededError, PagewardenError, TransportError
from pagewarden.v1 import inference_pb2 as pb

_POLICY = SERVICE_CONFIG["methodConfig"][0]["retryPolicy"]
# Servers renew their connections. These are gRPC's words, and its only sign, for a call that was
# put on one just as it closed, and so never arrived.
_UNSENT = re.compile("GOAWAY received; Error code: 0;|^Transport closed$")
_NAP = 0.2  # seconds; how long a pause may outlast its client
# To these, a server that is gone is an answer, and not something to wait out.
_FOR_EVERY_REPLICA = (pb.CancelRequest, pb.ListRequestsRequest, HealthCheckRequest)

_Channel = TypeVar("_Channel")
_Stub = TypeVar("_Stub")
_Request = TypeVar("_Request", bound=Message)


class Attempts(Generic[_Channel, _Stub, _Request]):
    """One call's attempts, in rounds: its preferred replica, a few others, gRPC's pick, then each.

    The balancer does not remember who refused, and concurrent calls share its rotation, so all the
    balanced attempts can land on the one full replica. That is why replicas are asked directly,
    both after the preferred one and at the end.
    """

    def __init__(
        self, client: BaseClient[_Channel, _Stub], request: _Request, options: CallOptions
    ) -> None:
        self.options = options
        self._client = client
        self._original = request
        self._persists = client._retries == "until_deadline" and not isinstance(
            request, _FOR_EVERY_REPLICA
        )
        self._has_begun = False
        self._rounds = 0
        self._last_refusal: PagewardenError | None = None
        self._begin_round()

    def _begin_round(self) -> None:
        client = self._recipient = self._client
        self._rounds += 1
        self._unsent = self._balanced = 0
        self._refusals: list[PagewardenError] = []  # of this round
        self._final: list[PagewardenError] = []  # the last balanced one, then each replica's
        self._unasked: list[BaseClient[_Channel, _Stub]] = []
        self._wait_at: BaseClient[_Channel, _Stub] | None = None
        self._prefers = bool(self.options.affinity) and len(client._route.replicas) > 1
        # Whether this attempt is one of those before gRPC's pick, each of which is probed.
        self.may_move_on = self._prefers and client._retries is not False
        self.request = self._original
        if self.may_move_on:
            self.request = _waiting_at_most(_affinity.QUEUE_SECONDS, self._original)

    def link(self) -> Link[_Channel, _Stub]:
        """The link of the attempt that starts now."""
        if self._has_begun and self._client._closed.is_set():
            raise TransportError("The client was closed.", code=grpc.StatusCode.CANCELLED)
        if self._has_begun and not self.options.seconds_left():  # gRPC might still send it
            raise self._out_of_time()
        self._has_begun = True
        link = self._recipient._link(by_affinity=self._prefers)
        self._route = link.route
        return link

    def pause_after(self, refusal: PagewardenError) -> Iterator[float]:
        """The naps until the next attempt. Raises if there is none. Blocks for a lookup."""
        if isinstance(refusal, DeadlineExceededError) and self._last_refusal:
            raise self._out_of_time()
        # Not by code: gRPC's own RESOURCE_EXHAUSTED means an oversize message, which none accepts.
        if not (isinstance(refusal, CacheBusyError) or is_gone(refusal)):
            raise refusal
        seconds = 0.0 if self._client._closed.is_set() else self._plan_next(refusal)
        return self._naps(time.monotonic() + min(seconds, self.options.seconds_left()))

    def _naps(self, until: float) -> Iterator[float]:
        while (left := until - time.monotonic()) > 0 and not self._client._closed.is_set():
            yield min(left, _NAP)

    def _plan_next(self, refusal: PagewardenError) -> float:
        """Chooses the next attempt's recipient and request, and returns the seconds until it."""
        if isinstance(refusal, TransportError) and _UNSENT.search(refusal.message):
            self._unsent += 1
            if self._unsent < _POLICY["maxAttempts"]:
                return 0.0
        # A traceback that is kept here would keep a dropped stream running.
        self._refusals.append(refusal.with_traceback(None))
        self._last_refusal = _most_telling(self._refusals[::-1])
        if self.may_move_on:
            self._move_on(refusal)
            return 0.0
        if self._final:
            self._recipient._note_refusal(refusal)
        else:
            self._balanced += 1
            if self._balanced < self._most_balanced():
                return refusal._pushback or _backoff(self._balanced)
            if isinstance(refusal, CacheBusyError):  # it has had its wait
                self.request = _waiting_at_most(0, self._original)
            self._unasked = self._client._others_to_ask(self._route)
        self._final.append(refusal)
        if self._unasked:
            self._recipient = self._unasked.pop()
            return 0.0
        return self._end_round()

    def _move_on(self, refusal: PagewardenError) -> None:
        """Offers the call to a few replicas, and then has it wait at one that was only busy."""
        if self._prefers:
            # grpcio does not say which replica was preferred, so it may be among these.
            self._prefers, self._unasked = False, self._client._some_replicas(_affinity.OFFERS)
        else:
            self._recipient._note_refusal(refusal)
            is_preferred = refusal.replica_id == self._refusals[0].replica_id
            if isinstance(refusal, CacheBusyError) and not is_preferred:
                self._wait_at = self._recipient
        if self._unasked:
            self._recipient, self.request = self._unasked.pop(), _waiting_at_most(0, self._original)
        elif self._wait_at and self.request is not self._original:
            self._recipient, self.request = self._wait_at, self._original
        else:
            self._recipient, self.request, self.may_move_on = self._client, self._original, False

    def _most_balanced(self) -> int:
        asked = self._client._retries
        repeats = self._route.is_fleet if asked in (None, "until_deadline") else asked
        return int(_POLICY["maxAttempts"]) if repeats else 1

    def _end_round(self) -> float:
        if not self._persists:
            raise _most_telling(self._final)
        delays = [each.retry_after for each in self._refusals if each.retry_after]
        # Never early, since the server has said when it will have room.
        seconds = min(delays) * random.uniform(1, 1.2) if delays else _backoff(self._rounds)
        self._begin_round()
        return seconds

    def _out_of_time(self) -> DeadlineExceededError:
        last = self._last_refusal
        message = "Deadline Exceeded" + (f". The last refusal was: {last}" if last else "")
        error = DeadlineExceededError(message, code=grpc.StatusCode.DEADLINE_EXCEEDED)
        error.last_refusal = last
        return error


def _most_telling(refusals: list[PagewardenError]) -> PagewardenError:
    """A server's own reason says more than gRPC's report that no replica is healthy."""
    return next((each for each in refusals if each.reason), refusals[0])


def _backoff(failures: int) -> float:
    first, most = (float(_POLICY[key].rstrip("s")) for key in ("initialBackoff", "maxBackoff"))
    growth = float(_POLICY["backoffMultiplier"]) ** min(failures - 1, 64)  # or it would overflow
    return min(first * growth, most) * random.uniform(0.8, 1.2)


def _waiting_at_most(seconds: int, request: _Request) -> _Request:
    offer = copy.copy(request)
    if isinstance(offer, pb.GenerateRequest | pb.ScoreRequest) and (
        not offer.HasField("max_queue_time") or offer.max_queue_time.seconds >= seconds
    ):
        offer.max_queue_time.FromSeconds(seconds)
    return offer
