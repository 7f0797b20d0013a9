"""Makes one answer out of the answers of several replicas."""

from collections.abc import Sequence

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from pagewarden.errors import PagewardenError, TransportError
from pagewarden.v1 import inference_pb2 as pb


def is_gone(error: PagewardenError) -> bool:
    # A server that is stopping cancels the calls that have arrived and not yet begun.
    return error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


def cancellation(outcomes: Sequence[pb.CancelResponse | PagewardenError]) -> pb.CancelResponse:
    """A replica that is gone runs nothing, but one that failed otherwise may have the request."""
    replies = [each for each in outcomes if isinstance(each, pb.CancelResponse)]
    for reply in replies:
        if reply.found:
            return reply
    for outcome in outcomes:
        if isinstance(outcome, PagewardenError) and (not replies or not is_gone(outcome)):
            raise outcome
    return replies[0]


def listing(outcomes: Sequence[list[pb.LiveRequest] | PagewardenError]) -> list[pb.LiveRequest]:
    """Leaves out a replica that is gone or silent, unless all are."""
    errors = [each for each in outcomes if isinstance(each, PagewardenError)]
    for error in errors:
        if not (is_gone(error) or isinstance(error, TransportError)):
            raise error
    if len(errors) == len(outcomes):
        raise errors[0]
    requests = [request for each in outcomes if isinstance(each, list) for request in each]
    return sorted(requests, key=lambda request: -request.age.ToNanoseconds())


def any_serving(outcomes: Sequence[HealthCheckResponse | PagewardenError]) -> bool:
    statuses = [each.status for each in outcomes if not isinstance(each, PagewardenError)]
    if not statuses:
        raise outcomes[0]
    return HealthCheckResponse.SERVING in statuses
