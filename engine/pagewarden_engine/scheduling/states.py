"""The recurrent state of one sequence, and the snapshots of it that the prefix cache gets.

A state cannot be cut back to an earlier token, so a prefix is a hit only where a snapshot was
taken. That costs no copy: the next span reads the snapshot, and writes to new pages.
"""

import sys
from array import array
from dataclasses import dataclass

from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.scheduling.ledger import Lease, Ledger

# An answer has a snapshot about this often, so that the next turn repeats no more than that.
SNAPSHOT_EVERY = 128
# The next turn of a chat often differs in the last few tokens of this one's prompt.
PROMPT_MARGIN = 8
# Where a prefix that was shared has no snapshot, one is worth a step if it saves this many tokens.
LEAST_SAVED = 64


@dataclass(slots=True)
class _State:
    pages: "array[int]"
    is_snapshot: bool = False  # so nothing writes it again
    is_shared: bool = False  # with other choices, so it is held until the request is settled


class States:
    def __init__(self, cache: CacheSpec) -> None:
        self._stops: set[int] = set()  # positions at which a span must end, for a snapshot
        self._cache = cache
        self._interval = max(SNAPSHOT_EVERY // cache.page_size, 1) * cache.page_size
        self._held: dict[int, _State] = {}  # by the tokens that each has read
        self._spare: list[array[int]] = []  # to write again, since a state is hundreds of pages
        self._fork: int | None = None
        self._routine: list[int] = []  # its latest snapshots that no stop asked for

    def stop_for_prompt(self, length: int) -> None:
        self._stops.add(self._entry_start(length - PROMPT_MARGIN))

    def stop_for_fork(self, position: int) -> None:
        """Other sequences will go on from the start of this position's entry."""
        self._fork = self._entry_start(position)
        self._stops.add(self._fork)

    def note_shared_prefix(self, length: int, last_snapshot: int) -> None:
        """Another sequence began with so many of its tokens, so more are likely to."""
        if length - last_snapshot >= LEAST_SAVED:
            self._stops.add(length)

    def tokens_to_stop(self, position: int) -> int:
        return min(
            (stop - position for stop in self._stops if stop > position), default=sys.maxsize
        )

    def outdated_by(self, position: int) -> list[int]:
        """The snapshots that a new one makes needless. The last may have been held until now."""
        if position in self._stops:
            return []
        outdated, self._routine = self._routine, [*self._routine[-1:], position]
        return outdated

    def advance(
        self, start: int, end: int, ledger: Ledger, lease: Lease, *, is_guess: bool
    ) -> "array[int]":
        """The pages of the state that a span reads, and then of the one that it writes."""
        if not is_guess:  # until the step returns, any guess may be the last that stands
            self.keep_only(start, ledger, lease)
        source = self._held.get(start)
        if source and not (source.is_snapshot or is_guess):
            pages = self._held.pop(start).pages
        elif self._spare:
            pages = self._spare.pop()
        else:
            count = self._cache.state_pages
            pages = array("i", [ledger.draw(lease, passing=True) for _ in range(count)])
        self._hold(end, pages, is_snapshot=end in self._stops or end % self._interval == 0)
        return (source.pages if source else pages) + pages

    def keep_only(self, position: int, ledger: Ledger, lease: Lease) -> None:
        for other in [each for each in self._held if each != position]:
            if not self._held[other].is_snapshot:
                self._spare.append(self._held.pop(other).pages)
            elif not self._held[other].is_shared:
                ledger.trade_in(lease, self._held.pop(other).pages)

    def take_hit(self, position: int, pages: list[int]) -> None:
        self._hold(position, array("i", pages), is_snapshot=True)

    def snapshot_at(self, position: int) -> "array[int] | None":
        state = self._held.get(position)
        return state.pages if state and state.is_snapshot else None

    def branch(self) -> "States":
        twin = States(self._cache)
        if self._fork:
            twin._held[self._fork] = self._held[self._fork]
        return twin

    def _hold(self, position: int, pages: "array[int]", *, is_snapshot: bool) -> None:
        self._held[position] = _State(pages, is_snapshot, is_shared=position == self._fork)

    def _entry_start(self, position: int) -> int:
        return position - position % self._cache.page_size
