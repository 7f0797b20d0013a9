"""One tenant's requests that wait for pages, in the order in which they get them."""

from bisect import insort
from collections.abc import Iterator

from pagewarden_engine.scheduling.request import Request, State

# A small request may pass one that does not fit yet, but not for ever.
MAX_OVERTAKES = 8
# Nor may it pass more than this many, so that admission costs the same however long the line is.
MAX_PASSED_AT_ONCE = 8
# Waiting this long is worth one level of priority, so a low one is not starved.
SECONDS_PER_PRIORITY = 5.0


class WaitingLine(list[Request]):
    """Next first."""

    def join(self, request: Request) -> None:
        insort(self, request, key=_rank)

    def front(self) -> Iterator[Request]:
        """The first request, and those that may pass all before them."""
        for request in self[: MAX_PASSED_AT_ONCE + 1]:
            yield request
            if request.state is State.PAUSED or request.overtaken >= MAX_OVERTAKES:
                return


def _rank(request: Request) -> tuple[bool, float]:
    """Paused requests go first, since they were promised their pages.

    All requests age at the same rate, so their order never changes while they wait.
    """
    if request.state is State.PAUSED:
        return False, request.key
    return True, request.submitted_at - request.spec.priority * SECONDS_PER_PRIORITY
