"""Decides whether a request gets its pages now, and if not, how long it would wait for them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pagewarden_engine.errors import BusyCause, CacheBusyError, ExceedsCapacityError
from pagewarden_engine.protocol.options import RequestSpec
from pagewarden_engine.scheduling.config import SchedulerConfig
from pagewarden_engine.scheduling.forecast import (
    Pace,
    Room,
    steps_at_least,
    steps_at_most,
    steps_until_room,
)
from pagewarden_engine.scheduling.ledger import Ledger
from pagewarden_engine.scheduling.request import Request, Verdict
from pagewarden_engine.scheduling.waiting import WaitingLine


@dataclass(frozen=True, slots=True)
class Quote:
    verdict: Verdict
    fits_now: bool
    estimated_wait: float  # seconds


class Admission:
    """Keeps the requests that hold pages and those that wait, and moves pages to and from them."""

    def __init__(self, config: SchedulerConfig) -> None:
        self.ledger = Ledger(config.total_pages)
        self.waiting = WaitingLine()
        self.running: dict[int, Request] = {}  # by key, in order of admission
        self.pace = Pace()
        self._config = config
        self.spare_sequences = config.max_running

    def required_pages(self, spec: RequestSpec) -> int:
        """Raises if the whole pool has fewer."""
        required, total = self._pages(spec, spec.budget), self.ledger.total
        if required > total:
            raise ExceedsCapacityError(
                required,
                total,
                spec.choices,
                guided=len(spec.prompts) > 1,
                budget_that_fits=self._budget_that_fits(spec),
                rolls=spec.may_roll,
                scores=bool(spec.continuations),
            )
        return required

    def reserve(self, request: Request) -> list[list[int]] | None:
        """Gives the request its lease and returns each prompt's hits, or None if it must wait."""
        if request.spec.sequences > self.spare_sequences:
            return None
        hits, budget = self._hits(request), self._budget_to_cover(request)
        pages = self._pages(request.spec, budget)
        pinned = [page for each in hits for page in each]
        request.lease = self.ledger.reserve(pages, pinned, renewable=request.spec.may_roll)
        if request.lease is None:
            return None
        request.covered_budget = budget
        self.running[request.key] = request
        self.spare_sequences -= request.spec.sequences
        return hits

    def cover_next_token(self, request: Request) -> bool:
        """Under overcommit, grows the lease as the output grows. False if pages have run short."""
        drawn = max(choice.drawn for choice in request.choices)
        budget = min(drawn + 1 + self._config.speculate, request.spec.budget)
        if budget > request.covered_budget:
            more = self._pages(request.spec, budget) - request.promised_pages
            if not self.ledger.extend(request.held_lease, more):
                return False
            request.covered_budget = budget
        return True

    def release(self, request: Request) -> int:
        """The one way by which pages return to the pool. Returns how many became available."""
        released = self.ledger.settle(request.held_lease)
        request.lease = None
        del self.running[request.key]
        self.spare_sequences += request.spec.sequences
        return released

    def verdict(self, request: Request) -> Verdict:
        hit_pages = sum(map(len, self._hits(request)))
        return Verdict(request.required_pages, hit_pages, self.ledger.available, len(self.waiting))

    def quote(self, newcomer: Request) -> Quote:
        need = self._need(newcomer)
        has_room = need.pages <= self.ledger.available and need.sequences <= self.spare_sequences
        fits_now = has_room and self.waiting.lets_through(newcomer)
        wait = 0.0 if fits_now else self._likely_wait(newcomer)
        return Quote(self.verdict(newcomer), fits_now, wait)

    def refusal(self, request: Request, cause: BusyCause) -> CacheBusyError:
        wait = self._likely_wait(request)
        return CacheBusyError(cause, request.required_pages, self.ledger.available, wait)

    def shortest_wait(self, request: Request) -> float:
        """Seconds, if it passes the whole queue, all stop early, and steps are at their fastest."""
        needs = [(request, self._need(request))]
        steps_left = partial(steps_at_least, draft_length=self._config.speculate)
        steps = steps_until_room(needs, self.running.values(), self._spare(), steps_left)
        return steps * self.pace.fastest

    def _likely_wait(self, request: Request) -> float:
        # Hits are left out for those ahead: looking up a whole queue's would make refusals slow.
        ahead = [each for each in self.waiting.ahead_of(request) if each is not request]
        share = 1 / self._config.overcommit
        needs = [(r, Room(math.ceil(r.required_pages * share), r.spec.sequences)) for r in ahead]
        needs.append((request, self._need(request)))
        steps_left = partial(steps_at_most, config=self._config)
        steps = steps_until_room(needs, self.running.values(), self._spare(), steps_left)
        return max(steps, 1) * self.pace.typical

    def _spare(self) -> Room:
        return Room(self.ledger.available, self.spare_sequences)

    def _need(self, request: Request) -> Room:
        pages = self._pages(request.spec, self._budget_to_cover(request))
        if not request.spec.may_roll:
            pages = self.ledger.cost(pages, (page for each in self._hits(request) for page in each))
        return Room(pages, request.spec.sequences)

    def _hits(self, request: Request) -> list[list[int]]:
        return [self.ledger.find(trunk.wanted_digests()) for trunk in request.trunks]

    def _budget_to_cover(self, request: Request) -> int:
        done = request.generated
        return done + math.ceil((request.spec.budget - done) / self._config.overcommit)

    def _budget_that_fits(self, spec: RequestSpec) -> int:
        if spec.continuations:
            return 0
        cache, total = self._config.cache, self.ledger.total
        lengths: Sequence[int] = [len(prompt) for prompt in spec.prompts]
        if spec.rolling:
            return cache.largest_budget(
                lengths, spec.choices, spec.budget, total, rolling=spec.rolling
            )
        # With a smaller budget, a prompt that was cut to make room for this one would grow.
        lengths, window = spec.uncut_lengths or lengths, self._config.context_window
        return cache.largest_budget(lengths, spec.choices, spec.budget, total, window)

    def _pages(self, spec: RequestSpec, budget: int) -> int:
        lengths = [len(prompt) for prompt in spec.prompts]
        if spec.continuations:
            return self._config.cache.scoring_pages(lengths[0], map(len, spec.continuations))
        return self._config.cache.required_pages(lengths, spec.choices, budget, spec.rolling)
