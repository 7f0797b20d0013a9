"""The requests that are not yet settled, as Cancel and ListRequests find them."""

import time
from itertools import count, islice

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_service import errors, limits
from pagewarden_service.access.directory import Caller
from pagewarden_service.intake.checks import Checks
from pagewarden_service.streaming.call import Call


class LiveRequests:
    def __init__(self, replica_id: str) -> None:
        self._replica_id = replica_id
        self._calls: dict[tuple[str, str], tuple[int, Call]] = {}  # by tenant and id, oldest first
        self._numbers = count(1)

    def add(self, call: Call) -> None:
        self._calls[call.tenant, call.request_id] = next(self._numbers), call

    def remove(self, call: Call) -> None:
        del self._calls[call.tenant, call.request_id]

    def find(self, tenant: str, request_id: str) -> Call | None:
        found = self._calls.get((tenant, request_id))
        return found[1] if found else None

    def list(self, request: pb.ListRequestsRequest, caller: Caller) -> pb.ListRequestsResponse:
        check = Checks()
        size = request.page_size if request.HasField("page_size") else limits.MAX_LISTED_REQUESTS
        check.within(size, 1, limits.MAX_LISTED_REQUESTS, "page_size")
        after = self._place_of(check, request.page_token)
        tenant = tenant_named(check, request.tenant, caller)
        check.finish(request)

        sees_all = caller.is_operator and not request.tenant
        visible = (
            (number, call)
            for number, call in self._calls.values()
            if number > after and (sees_all or call.tenant == tenant)
        )
        page = list(islice(visible, size))
        return pb.ListRequestsResponse(
            requests=[_describe(call) for _, call in page],
            next_page_token=f"{self._replica_id}/{page[-1][0]}" if next(visible, None) else "",
            replica_id=self._replica_id,
        )

    def _place_of(self, check: Checks, token: str) -> int:
        replica_id, _, number = token.rpartition("/")
        is_ours = replica_id == self._replica_id and number.isdecimal() and len(number) < 20
        check.that(is_ours or not token, "page_token", "is not one that this replica gave")
        return int(number) if is_ours else 0


def tenant_named(check: Checks, tenant: str, caller: Caller) -> str:
    """The tenant that a request's `tenant` field means."""
    if tenant and not caller.is_operator:
        raise errors.permission_denied()
    check.at_most(tenant.encode(), limits.MAX_TENANT_BYTES, "tenant", "bytes")
    return tenant or caller.tenant


def _describe(call: Call) -> pb.LiveRequest:
    entry = pb.LiveRequest(
        request_id=call.request_id, tenant=call.tenant, state=pb.REQUEST_STATE_PREPARING
    )
    entry.age.FromNanoseconds(round((time.monotonic() - call.opened_at) * 1e9))
    if request := call.request:
        entry.state = pb.RequestState.Value(f"REQUEST_STATE_{request.state.name}")
        entry.prompt_tokens = len(request.spec.prompts[0])
        entry.completion_tokens = sum(len(choice.output) for choice in request.choices)
        if lease := request.lease:
            entry.used_pages, entry.reserved_pages = lease.held, lease.reserved
    return entry
