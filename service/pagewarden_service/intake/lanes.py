"""Runs text work off the event loop, with a bound on how much of it waits."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pagewarden_service import errors

LARGE_BYTES = 64 * 1024
MAX_WAITING_LARGE_BYTES = 16 * 2**20

_T = TypeVar("_T")


class _Lane:
    def __init__(self, threads: int, capacity: int) -> None:
        self._executor = ThreadPoolExecutor(threads, "text")
        self._room = capacity

    def run(self, work: Callable[[], _T], weight: int) -> asyncio.Future[_T]:
        if weight > self._room:
            raise errors.tokenizer_busy()
        self._room -= weight
        # The executor keeps a cancelled job until its turn, so the job must let go of its text.
        held = [work]

        def give_back(_: object) -> None:
            held.clear()
            self._room += weight

        future = asyncio.wrap_future(self._executor.submit(lambda: held[0]()))
        future.add_done_callback(give_back)
        return future


class Lanes:
    """Large texts wait only for each other, and take one at a time the memory that they need."""

    def __init__(self, most_waiting: int) -> None:
        self._small = _Lane(2, most_waiting)
        self._large = _Lane(1, MAX_WAITING_LARGE_BYTES)
        self._constrained = _Lane(1, MAX_WAITING_LARGE_BYTES + most_waiting * LARGE_BYTES)

    def run(
        self, work: Callable[[], _T], size: int, *, constrained: bool = False
    ) -> asyncio.Future[_T]:
        """Raises CACHE_BUSY if the lane is full. Cancelling the future drops work not yet begun."""
        if constrained:  # compiling one may be slow, and must delay only others like it
            return self._constrained.run(work, max(size, LARGE_BYTES))
        return self._large.run(work, size) if size > LARGE_BYTES else self._small.run(work, 1)
