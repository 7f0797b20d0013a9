"""The requests that wait for pages, and the order in which they get them."""

from bisect import bisect_right, insort
from collections.abc import Callable, Iterator

from pagewarden_engine.scheduling.request import Request, State

# A small request may pass one that does not fit yet, but not for ever.
MAX_OVERTAKES = 8
# Nor may it pass more than this many, so that admission costs the same however long the line is.
MAX_PASSED_AT_ONCE = 8
# Waiting this long is worth one level of priority, so a low one is not starved.
SECONDS_PER_PRIORITY = 5.0


class WaitingLine:
    def __init__(self) -> None:
        self._requests: list[Request] = []  # next first

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.copy())

    def join(self, request: Request) -> None:
        insort(self._requests, request, key=_rank)

    def leave(self, request: Request) -> None:
        self._requests.remove(request)

    def ahead_of(self, newcomer: Request) -> list[Request]:
        return self._requests[: self._place_of(newcomer)]

    def lets_through(self, newcomer: Request) -> bool:
        place = self._place_of(newcomer)
        return place <= MAX_PASSED_AT_ONCE and all(map(_may_be_passed, self._requests[:place]))

    def admit_newcomer(self, newcomer: Request, try_admit: Callable[[Request], bool]) -> bool:
        """Offers a request that is not in the line, if it may pass all that rank before it."""
        if self.lets_through(newcomer) and try_admit(newcomer):
            _overtake(self.ahead_of(newcomer))
            return True
        return False

    def admit_waiting(self, try_admit: Callable[[Request], bool]) -> None:
        """Offers each request to `try_admit` in order, as far as overtaking allows."""
        blocked: list[Request] = []
        while len(blocked) < min(len(self._requests), MAX_PASSED_AT_ONCE + 1):
            request = self._requests[len(blocked)]
            if try_admit(request):
                del self._requests[len(blocked)]
                _overtake(blocked)
            else:
                blocked.append(request)
            if not all(map(_may_be_passed, blocked)):
                return

    def _place_of(self, newcomer: Request) -> int:
        return bisect_right(self._requests, _rank(newcomer), key=_rank)


def _rank(request: Request) -> tuple[bool, float]:
    """Paused requests go first, since they were promised their pages.

    All requests age at the same rate, so their order never changes while they wait.
    """
    if request.state is State.PAUSED:
        return False, request.key
    return True, request.submitted_at - request.spec.priority * SECONDS_PER_PRIORITY


def _may_be_passed(request: Request) -> bool:
    return request.state is State.QUEUED and request.overtaken < MAX_OVERTAKES


def _overtake(requests: list[Request]) -> None:
    for request in requests:
        request.overtaken += 1
