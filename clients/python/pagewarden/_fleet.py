"""Makes one answer out of the answers of several replicas."""

from collections.abc import Sequence
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from pagewarden.errors import CacheBusyError, PagewardenError
from pagewarden.v1 import inference_pb2 as pb

_Request = TypeVar("_Request", bound=Message)

# A server that is stopping cancels the calls that have arrived and not yet begun.
_GONE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


def cancellation(outcomes: Sequence[pb.CancelResponse | PagewardenError]) -> pb.CancelResponse:
    """A replica that is gone runs nothing, but one that failed otherwise may have the request."""
    replies = [each for each in outcomes if isinstance(each, pb.CancelResponse)]
    for reply in replies:
        if reply.found:
            return reply
    for outcome in outcomes:
        if isinstance(outcome, PagewardenError) and (not replies or outcome.code not in _GONE):
            raise outcome
    return replies[0]


def any_serving(outcomes: Sequence[bool | PagewardenError]) -> bool:
    failures = [each for each in outcomes if isinstance(each, PagewardenError)]
    if len(failures) == len(outcomes):
        raise failures[0]
    return True in outcomes


def another_may_accept(refusal: PagewardenError) -> bool:
    # Not by code: gRPC's own RESOURCE_EXHAUSTED means an oversize message, which none accepts.
    return isinstance(refusal, CacheBusyError) or refusal.code in _GONE


def last_offer(request: _Request, refusal: PagewardenError) -> _Request:
    """What each replica is sent in turn, once gRPC's retries are spent.

    round_robin does not remember who refused, and concurrent calls share its rotation, so all its
    attempts can land on the one full replica. A request that has had its wait does not wait again.
    """
    offer = type(request)()
    offer.CopyFrom(request)
    if isinstance(refusal, CacheBusyError) and isinstance(
        offer, pb.GenerateRequest | pb.ScoreRequest
    ):
        offer.max_queue_time.FromSeconds(0)
    return offer


def most_telling(refusals: Sequence[PagewardenError]) -> PagewardenError:
    """A server's own reason says more than gRPC's report that no replica is healthy."""
    return next((refusal for refusal in refusals if refusal.reason), refusals[0])
