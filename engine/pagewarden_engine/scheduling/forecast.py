"""How long a request would wait, from what the others have left to do and the rate of steps."""

import heapq
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pagewarden_engine.scheduling.config import SchedulerConfig
from pagewarden_engine.scheduling.request import Request

_SMOOTHING = 0.05  # the weight of the latest step, or of the latest ending


@dataclass(slots=True)
class Pace:
    """How long steps and requests have lately taken. Zero until one has been measured."""

    typical: float = 0.0  # seconds for a step
    fastest: float = 0.0
    steps: int = 0  # since the start
    _request_steps: float = 0.0
    _endings: float = 0.0

    @property
    def steps_per_request(self) -> float:
        """Those still running count too, so it grows for as long as none ends."""
        return self._request_steps / max(self._endings, 1)

    def observe_ending(self) -> None:
        self._request_steps *= 1 - _SMOOTHING
        self._endings = (self._endings + 1) * (1 - _SMOOTHING)

    def observe(self, seconds: float, running: int) -> None:
        self.steps += 1
        self._request_steps += running
        self.typical += (seconds - self.typical) * (_SMOOTHING if self.typical else 1)
        self.fastest = min(self.fastest or seconds, seconds)


class Room(NamedTuple):
    pages: int
    sequences: int


def steps_at_most(request: Request, config: SchedulerConfig) -> int:
    """Steps that the request has left if it uses its whole budget."""
    unread = sum(len(trunk.tokens) - trunk.planned for trunk in request.trunks)
    spec, step_tokens = request.spec, config.step_tokens
    scoring_tokens = min(step_tokens, max(config.scoring_rows, 1))
    if spec.continuations:
        unscored = sum(map(len, spec.continuations)) - sum(each.drawn for each in request.choices)
        return unread // step_tokens + unscored // scoring_tokens + 1
    reading = unread // (scoring_tokens if request.tokens_to_score else step_tokens)
    return reading + spec.budget - request.generated


def steps_at_least(request: Request, draft_length: int) -> int:
    """Steps that it has left if it stops as soon as it may, and every draft is right."""
    spec = request.spec
    if spec.continuations:
        return 0
    can_stop = spec.sampling.stop_ids or spec.has_stop_strings
    tokens = (spec.sampling.min_tokens if can_stop else spec.budget) - request.generated
    return max(tokens, 0) // (1 + draft_length)


def likely_steps(
    running: Collection[Request], pace: Pace, config: SchedulerConfig
) -> Callable[[Request], int]:
    """Few answers use their budgets. So the running ones are taken to end at the recent rate."""
    parts = {request: place / len(running) for place, request in enumerate(running, start=1)}

    def steps_left(request: Request) -> int:
        usual = round(pace.steps_per_request * parts.get(request, 1))
        least = steps_at_least(request, config.speculate)
        return min(max(usual, least), steps_at_most(request, config))

    return steps_left


def steps_until_room(
    needs: Iterable[tuple[Request, Room]],
    running: Iterable[Request],
    spare: Room,
    steps_left: Callable[[Request], int],
) -> int:
    """Steps until the last of `needs` is admitted, if they are admitted in order."""
    endings = [(steps_left(r), Room(r.promised_pages, r.spec.sequences)) for r in running]
    heapq.heapify(endings)
    step, (pages, sequences) = 0, spare
    for request, need in needs:
        while endings and (pages < need.pages or sequences < need.sequences):
            step, freed = heapq.heappop(endings)
            pages, sequences = pages + freed.pages, sequences + freed.sequences
        pages, sequences = pages - need.pages, sequences - need.sequences
        heapq.heappush(endings, (step + steps_left(request), need))
    return step
