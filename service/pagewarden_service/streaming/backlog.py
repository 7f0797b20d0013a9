"""Bounds the answers that are computed in full, and that their clients are slow to read."""

import time
from collections.abc import Iterable

from pagewarden_engine.api import Request
from pagewarden_service import errors, limits
from pagewarden_service.streaming.call import Call

_CHECK_EVERY = 1.0  # seconds
# What the Python objects take.
_TOKEN_BYTES, _LOGPROBS_BYTES, _ALTERNATIVE_BYTES = 40, 256, 80


class Backlog:
    """A client that takes a message now and then never stalls, and its pages are long returned."""

    def __init__(self, stall_timeout: float) -> None:
        self._stall_timeout = stall_timeout
        self._next_check = 0.0

    def shed(self, calls: Iterable[Call]) -> None:
        """Gives up the largest of the late answers, until the rest fit."""
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + _CHECK_EVERY
        late = {
            call: _held_bytes(request)
            for call in calls
            if (request := call.request) and now - (request.settled_at or now) > self._stall_timeout
        }
        room = limits.LATE_ANSWER_BYTES
        for call in sorted(late, key=late.__getitem__):
            room -= late[call]
            if room < 0:
                call.discard(errors.fell_behind())


def _held_bytes(request: Request) -> int:
    tokens = sum(len(choice.output) for choice in request.choices)
    scored = len(request.prompt_logprobs) + sum(len(each.logprobs) for each in request.choices)
    alternatives = request.spec.sampling.logprobs or 0
    prompt_bytes = 4 * sum(map(len, request.spec.prompts))
    score_bytes = _LOGPROBS_BYTES + alternatives * _ALTERNATIVE_BYTES
    return prompt_bytes + tokens * _TOKEN_BYTES + scored * score_bytes
