"""Slows the refusals of a tenant that comes back at once, however often it is refused."""

import time
from collections.abc import Callable

from pagewarden_service import limits

_INTERVAL = 1 / limits.REFUSALS_PER_SECOND


class RefusalPacer:
    """However cheap a refusal is, callers in a tight loop would fill a core with them."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._due_at: dict[str, float] = {}  # by tenant: when its last refusal was to be sent

    def note_answer(self, tenant: str) -> None:
        """A server that answers more can afford to refuse more."""
        if tenant in self._due_at:
            self._due_at[tenant] -= limits.REFUSALS_PER_ANSWER * _INTERVAL

    def hold(self, tenant: str) -> float:
        """Seconds for which one more refusal should wait."""
        now = self._clock()
        earliest = now - limits.REFUSAL_BURST * _INTERVAL
        due = max(self._due_at.get(tenant, earliest), earliest) + _INTERVAL
        self._due_at[tenant] = due = min(due, now + limits.MAX_REFUSAL_HOLD_SECONDS)
        return max(due - now, 0.0)
