"""The requests that wait for pages, and the order in which they get them."""

from collections.abc import Callable, Iterator

from pagewarden_engine.scheduling.request import Request, State

# A small request may pass one that does not fit yet, but not for ever.
MAX_OVERTAKES = 8


class WaitingLine:
    def __init__(self) -> None:
        self._requests: list[Request] = []  # next first

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests.copy())

    def join(self, request: Request) -> None:
        """Paused requests go first, since they were promised their pages. Then the oldest."""
        self._requests.append(request)
        if request.state is State.PAUSED:
            self._requests.sort(key=lambda r: (r.state is not State.PAUSED, r.key))

    def leave(self, request: Request) -> None:
        self._requests.remove(request)

    def admit_waiting(self, try_admit: Callable[[Request], bool]) -> None:
        """Offers each request to `try_admit` in order, as far as overtaking allows."""
        blocked: list[Request] = []
        for request in self:
            if try_admit(request):
                self.leave(request)
                _overtake(blocked)
                if not all(map(_may_be_passed, blocked)):
                    return
            elif _may_be_passed(request):
                blocked.append(request)
            else:
                return

    def admit_newcomer(self, request: Request, try_admit: Callable[[Request], bool]) -> bool:
        """Offers a request that is not in the line, if it may pass all that are."""
        if all(map(_may_be_passed, self._requests)) and try_admit(request):
            _overtake(self._requests)
            return True
        return False


def _may_be_passed(request: Request) -> bool:
    return request.state is State.QUEUED and request.overtaken < MAX_OVERTAKES


def _overtake(requests: list[Request]) -> None:
    for request in requests:
        request.overtaken += 1
