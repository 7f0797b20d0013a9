"""A seeded model of chats on a fleet. docs/replicas.md says what it leaves out."""

import heapq
import math
import random
from bisect import bisect
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, count

PLACES = 16  # requests that a replica runs at once
CACHE_TOKENS = 200_000
PREFILL_RATE, DECODE_RATE = 1000, 40  # tokens a second, for each running request
TURNS, MEAN_TOKENS, MEAN_THOUGHT = 10, 200, 10  # in a question or an answer; seconds between turns
WARM_UP, LOSS, END = 300, 450, 600  # seconds
# The defaults of the server and of the clients.
QUEUE_SECONDS, OFFERS, BALANCED_ATTEMPTS, REPORT_MEMORY = 30, 4, 3, 5


@dataclass(frozen=True, slots=True)
class Policy:
    affinity: bool = True
    patience: float | None = 1  # seconds to wait for the preferred replica; None never leaves it
    ring_size: int = 4096


@dataclass(frozen=True, slots=True)
class Scenario:
    replicas: int
    utilization: float  # of all the places, if every turn found its prefix
    lost: int = 0


@dataclass(slots=True)
class Result:
    """Of the turns that began after the warm-up."""

    computed: int = 0
    ideal: int = 0
    refused: int = 0
    waits: list[float] = field(default_factory=list)
    first_tokens: list[float] = field(default_factory=list)
    busy_seconds: list[float] = field(default_factory=list)  # of each surviving replica


@dataclass(eq=False, slots=True)
class _Chat:
    place_on_ring: float
    turns: deque[tuple[int, int, float]]  # question, answer, and the seconds until the next
    history: int = 0  # tokens
    asked_at: float = 0
    attempts: Iterator[tuple["_Replica", float]] = field(init=False)


@dataclass(eq=False, slots=True)
class _Replica:
    is_alive: bool = True
    running: int = 0
    queue: dict[_Chat, float] = field(default_factory=dict)  # in order, with when each joined
    cache: OrderedDict[_Chat, int] = field(default_factory=OrderedDict)
    cached_tokens: int = 0
    busy_seconds: float = 0
    # The load report's sums.
    served: float = 0
    refused: float = 0
    demand: float = 0

    def remember(self, chat: _Chat) -> None:
        self.cached_tokens += chat.history - self.cache.pop(chat, 0)
        self.cache[chat] = chat.history
        while self.cached_tokens > CACHE_TOKENS:
            self.cached_tokens -= self.cache.popitem(last=False)[1]

    def weight(self) -> float:
        """weighted_round_robin's, or 0 while there is no report."""
        if not self.served:
            return 0
        return self.served / (self.demand + REPORT_MEMORY * self.refused / self.served)


class Fleet:
    def __init__(self, scenario: Scenario, policy: Policy, seed: int) -> None:
        self._policy = policy
        self._rng = random.Random(seed)
        self._now = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[object, ...]]] = []
        self._order = count()
        self._result = Result()
        self._alive = [_Replica() for _ in range(scenario.replicas)]
        points = math.ceil(policy.ring_size / scenario.replicas)
        self._ring = sorted(
            ((self._rng.random(), replica) for replica in self._alive for _ in range(points)),
            key=lambda point: point[0],
        )
        for start, chat in _chats(scenario, random.Random(f"chats {seed}")):
            self._at(start, self._ask, chat)
        self._at(LOSS, self._lose, scenario.lost)
        self._reweigh()

    def run(self) -> Result:
        while self._events:
            self._now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        self._result.busy_seconds = [replica.busy_seconds for replica in self._alive]
        return self._result

    def _at(self, when: float, action: Callable[..., None], *arguments: object) -> None:
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def _attempts(self, chat: _Chat) -> Iterator[tuple[_Replica, float]]:
        """The client's policy: where each attempt goes, and how long it may wait there."""
        if self._policy.affinity and self._policy.patience is not None:
            yield (preferred := self._preferred(chat)), self._policy.patience
            offered = self._rng.sample(self._alive, min(OFFERS, len(self._alive)))
            for replica in offered:
                yield replica, 0
            if others := [replica for replica in offered if replica is not preferred]:
                yield others[-1], QUEUE_SECONDS
        if self._policy.patience is None:
            for _ in range(BALANCED_ATTEMPTS):
                yield self._preferred(chat), QUEUE_SECONDS
            return
        for _ in range(BALANCED_ATTEMPTS):
            yield self._rng.choices(self._alive, cum_weights=self._weights)[0], QUEUE_SECONDS
        for replica in self._rng.sample(self._alive, len(self._alive)):
            yield replica, 0

    def _preferred(self, chat: _Chat) -> _Replica:
        index = bisect(self._ring, chat.place_on_ring, key=lambda point: point[0])
        return self._ring[index % len(self._ring)][1]

    def _ask(self, chat: _Chat) -> None:
        if self._now < END:
            chat.asked_at, chat.attempts = self._now, self._attempts(chat)
            self._try_next(chat)

    def _try_next(self, chat: _Chat) -> None:
        for replica, patience in chat.attempts:
            if replica.running < PLACES:
                return self._start(replica, chat, self._now)
            if patience:
                replica.queue[chat] = self._now
                return self._at(self._now + patience, self._time_out, replica, chat, self._now)
            replica.refused += 1
        self._result.refused += chat.asked_at >= WARM_UP  # and its user gives up
        return None

    def _time_out(self, replica: _Replica, chat: _Chat, joined: float) -> None:
        if replica.queue.get(chat) == joined:
            del replica.queue[chat]
            replica.refused += 1
            replica.demand += (self._now - joined) / PLACES
            self._try_next(chat)

    def _start(self, replica: _Replica, chat: _Chat, joined: float) -> None:
        question, answer, _ = chat.turns[0]
        missed = chat.history + question - replica.cache.get(chat, 0)
        seconds = missed / PREFILL_RATE + answer / DECODE_RATE
        replica.running += 1
        self._at(self._now + seconds, self._finish, replica, chat, joined)
        if chat.asked_at >= WARM_UP:
            replica.busy_seconds += seconds
            self._result.computed += missed + answer
            self._result.ideal += question + answer
            self._result.waits.append(self._now - chat.asked_at)
            self._result.first_tokens.append(self._now - chat.asked_at + missed / PREFILL_RATE)

    def _finish(self, replica: _Replica, chat: _Chat, joined: float) -> None:
        if not replica.is_alive:
            return self._ask(chat)  # its stream broke, and its user asks again
        question, answer, thought = chat.turns.popleft()
        chat.history += question + answer
        replica.remember(chat)
        replica.running -= 1
        replica.served += 1
        replica.demand += (self._now - joined) / PLACES
        if chat.turns:
            self._at(self._now + thought, self._ask, chat)
        if first := next(iter(replica.queue), None):
            self._start(replica, first, replica.queue.pop(first))
        return None

    def _lose(self, how_many: int) -> None:
        lost, self._alive = self._alive[:how_many], self._alive[how_many:]
        for replica in lost:
            replica.is_alive, replica.running = False, PLACES
        self._ring = [point for point in self._ring if point[1].is_alive]
        self._weigh()
        for replica in lost:
            waiting, replica.queue = replica.queue, {}
            for chat in waiting:
                self._try_next(chat)

    def _reweigh(self) -> None:
        """Once a second, as weighted_round_robin does."""
        self._weigh()
        fading = math.exp(-1 / REPORT_MEMORY)
        for replica in self._alive:
            replica.served *= fading
            replica.refused *= fading
            replica.demand *= fading
        if self._now < END:
            self._at(self._now + 1, self._reweigh)

    def _weigh(self) -> None:
        weights = [replica.weight() for replica in self._alive]
        known = list(filter(None, weights)) or [1]
        mean = sum(known) / len(known)
        self._weights = list(accumulate(weight or mean for weight in weights))


def _chats(scenario: Scenario, rng: random.Random) -> Iterator[tuple[float, _Chat]]:
    """A Poisson stream of chats, the same under every policy."""

    def tokens() -> int:
        return math.ceil(rng.expovariate(1 / MEAN_TOKENS))

    chat_seconds = TURNS * MEAN_TOKENS * (1 / PREFILL_RATE + 1 / DECODE_RATE)
    rate = scenario.utilization * scenario.replicas * PLACES / chat_seconds
    start = 0.0
    while (start := start + rng.expovariate(rate)) < END:
        turns = deque((tokens(), tokens(), rng.expovariate(1 / MEAN_THOUGHT)) for _ in range(TURNS))
        yield start, _Chat(rng.random(), turns)
