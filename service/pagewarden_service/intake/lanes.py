"""Runs slow work off the event loop, the least first, so that it delays only work of its size."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

from pagewarden_service import limits
from pagewarden_service.intake.line import Line

_T = TypeVar("_T")
_ALIKE_BYTES = 4096  # work that differs by less keeps the order of its arrival


class Ticket(NamedTuple):
    """What a request shows at each lane."""

    tenant: str
    patience: float  # seconds
    screen: Callable[[], None] = lambda: None  # raises when its turn comes, to spare the work


class Lane:
    def __init__(self, purpose: str, threads: int, capacity: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "lane")
        self._line = Line(purpose, threads, capacity)

    async def run(self, work: Callable[[], _T], size: int, held: int, ticket: Ticket) -> _T:
        """`size` measures the work and `held` the memory that waits for it, both in bytes.

        Raises CACHE_BUSY if the lane is full, or the work does not begin in time.
        """
        weight = max(held, limits.LARGE_TEXT_BYTES)  # which bounds their number too
        patience = max(ticket.patience, limits.MIN_LANE_SECONDS)
        await self._line.enter(ticket.tenant, size // _ALIKE_BYTES, weight, patience)
        try:
            ticket.screen()
        except Exception:
            self._line.leave(weight)
            raise

        def leave(done: asyncio.Future[_T]) -> None:
            done.exception()  # asyncio would log one that nobody asked for
            self._line.leave(weight)

        running = asyncio.wrap_future(self._executor.submit(work))
        running.add_done_callback(leave)
        await asyncio.wait([running])  # a thread cannot be cancelled, so it keeps its place
        return running.result()


class Lanes:
    """Large texts wait only for each other, and take one at a time the memory that they need."""

    def __init__(self, most_waiting: int) -> None:
        small_bytes, large_bytes = most_waiting * limits.LARGE_TEXT_BYTES, limits.LARGE_LANE_BYTES
        self._small = Lane("tokenized", 2, small_bytes)
        self._large = Lane("tokenized", 1, large_bytes)
        self.constraints = Lane("compiled", 1, small_bytes + large_bytes)

    def for_text(self, size: int) -> Lane:
        return self._large if size > limits.LARGE_TEXT_BYTES else self._small
