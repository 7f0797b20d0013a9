"""A wait for one of a few places, bounded in time and in what the waiters hold."""

import asyncio
from bisect import insort
from collections import Counter
from dataclasses import dataclass, field
from operator import attrgetter

from pagewarden_engine.errors import BusyCause
from pagewarden_service import errors


@dataclass(slots=True, eq=False)
class _Waiter:
    tenant: str
    rank: float
    weight: int
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    refusal: BusyCause | None = None


class Line:
    """Tenants take turns. Within one, the lowest rank goes first, and equals in their order.

    When it is full, it refuses the last of the tenant whose waiters weigh most.
    """

    def __init__(self, purpose: str, places: int, capacity: int) -> None:
        self._purpose = purpose  # completes "waiting to be"
        self._free_places = places
        self._room = capacity  # for the weight of those that wait or have a place
        self._waiting: dict[str, list[_Waiter]] = {}  # by tenant, the next to have a turn first
        self._weights: Counter[str] = Counter()  # of those

    @property
    def is_waited_for(self) -> bool:
        return bool(self._waiting)

    async def enter(self, tenant: str, rank: float, weight: int, patience: float) -> None:
        """Takes a place, which `leave` must give back, or raises CACHE_BUSY."""
        self._room -= weight
        if self._free_places and self._room >= 0:
            self._free_places -= 1
            return
        waiter = _Waiter(tenant, rank, weight)
        insort(self._waiting.setdefault(tenant, []), waiter, key=attrgetter("rank"))
        self._weights[tenant] += weight
        while self._room < 0:
            heaviest = max(reversed(self._weights), key=self._weights.__getitem__)
            self._dismiss(self._waiting[heaviest][-1], BusyCause.QUEUE_FULL)
        loop = asyncio.get_running_loop()
        timer = loop.call_later(patience, self._dismiss, waiter, BusyCause.QUEUE_TIMEOUT)
        try:
            await waiter.answered.wait()
        except asyncio.CancelledError:
            self._dismiss(waiter, BusyCause.QUEUE_TIMEOUT)
            if waiter.refusal is None:  # its turn had just come
                self.leave(weight)
            raise
        finally:
            timer.cancel()
        if waiter.refusal:
            raise errors.line_busy(self._purpose, waiter.refusal)

    def leave(self, weight: int) -> None:
        self._room += weight
        if self._waiting:
            tenant = next(iter(self._waiting))
            waiters = self._waiting[tenant] = self._waiting.pop(tenant)
            self._answer(waiters[0])
        else:
            self._free_places += 1

    def _dismiss(self, waiter: _Waiter, cause: BusyCause) -> None:
        if not waiter.answered.is_set():
            self._room += waiter.weight
            waiter.refusal = cause
            self._answer(waiter)

    def _answer(self, waiter: _Waiter) -> None:
        tenant = waiter.tenant
        self._waiting[tenant].remove(waiter)
        self._weights[tenant] -= waiter.weight
        if not self._waiting[tenant]:
            del self._waiting[tenant], self._weights[tenant]
        waiter.answered.set()
