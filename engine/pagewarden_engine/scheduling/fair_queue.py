"""The tenants' lines, in turn: the tenant that has had least for its weight goes first.

This is start-time fair queueing, with charges made as they arise, since no answer's length is
known beforehand. A clock follows the tenants that are being admitted, and one that begins to wait
starts no earlier than that. So nobody saves up a share, or owes for what nobody else wanted.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import NamedTuple

from pagewarden_engine.scheduling.accounts import Account, Terms
from pagewarden_engine.scheduling.config import SchedulerConfig
from pagewarden_engine.scheduling.request import Request, State
from pagewarden_engine.scheduling.waiting import WaitingLine

# What a tenant holds counts as if it kept it for so many more steps. Otherwise one tenant would
# take all the places that come free together.
STEPS_AHEAD = 64
# A level of priority is a head start of so many steps of the whole server: about five seconds.
STEPS_PER_PRIORITY = 200


class _Turn(NamedTuple):
    is_new: bool  # a paused request goes before every new one
    place: float
    key: int  # of the line's first request: it breaks every tie
    account: Account
    priority: int  # as it counts


class FairQueue:
    def __init__(self, config: SchedulerConfig) -> None:
        self.accounts: dict[str, Account] = {}
        self.lines: dict[Account, WaitingLine] = {}  # none is empty
        self._terms: Mapping[str, Terms] = {}
        self._length = 0
        self._clock = 0.0
        # A sequence's even part of the pool costs as much in a step as its token does.
        self._tokens_per_page = config.max_running / config.total_pages
        self._tokens_per_priority = STEPS_PER_PRIORITY * config.max_running
        self._order: list[_Turn] = []
        self._turns: dict[Account, _Turn] = {}
        self._moved: set[Account] = set()  # those whose turns are out of date

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Request]:
        return iter(list(chain.from_iterable(self.lines.values())))

    def account(self, tenant: str) -> Account:
        if tenant not in self.accounts:
            self.accounts[tenant] = Account(terms=self.terms_of(tenant))
        return self.accounts[tenant]

    def terms_of(self, tenant: str) -> Terms:
        return self._terms.get(tenant) or Terms()

    def set_terms(self, terms: Mapping[str, Terms]) -> None:
        """A tenant that is no longer listed keeps its terms, and is forgotten once it is idle."""
        self._terms = terms
        self.accounts = {
            tenant: account
            for tenant, account in self.accounts.items()
            if tenant in terms or account.running or account in self.lines
        }
        for tenant, account in self.accounts.items():
            account.terms = terms.get(tenant, account.terms)
        self._moved.update(self.lines)

    def join(self, request: Request) -> None:
        account = request.account
        if account not in self.lines:
            self.lines[account] = WaitingLine()
            self.catch_up(account)
        self.lines[account].join(request)
        self._length += 1
        self._moved.add(account)

    def leave(self, request: Request) -> None:
        account = request.account
        self.lines[account].remove(request)
        if not self.lines[account]:
            del self.lines[account]
        self._length -= 1
        self._moved.add(account)

    def in_turn(self) -> Iterator[WaitingLine]:
        """Nothing may join or leave while it is read."""
        while self._moved:
            self._refile(self._moved.pop())
        return (self.lines[turn.account] for turn in self._order)

    def charge_for_pages(self, holders: Iterable[Account]) -> None:
        """Called for each step. Their tokens have paid for an even part of the pool."""
        for account in holders:
            account.charge(self._rate(account) - account.sequences)
            self.note_change(account)
            if not self.lines:  # nobody else wants what it is using
                self._clock = max(self._clock, account.served)

    def note_change(self, account: Account) -> None:
        """Its charges or what it holds have changed."""
        if account in self.lines:
            self._moved.add(account)

    def advance_clock(self, admitted: Account, rival: Request | None) -> None:
        """`rival` is the first in turn of the others. One admitted before it sets no pace."""
        reached = min(admitted.served, self._start(rival)) if rival else admitted.served
        self._clock = max(self._clock, reached)

    def catch_up(self, account: Account) -> None:
        """It gets no credit for the time in which it wanted no more, or could have none."""
        if account.served < self._clock:
            account.served = self._clock
            self.note_change(account)

    def _rate(self, account: Account) -> float:
        """What it is charged for a step in which its sequences get a token each."""
        return max(account.sequences, account.pages * self._tokens_per_page)

    def _start(self, request: Request) -> float:
        return request.account.served - _priority(request) * self._tokens_per_priority

    def _refile(self, account: Account) -> None:
        if turn := self._turns.pop(account, None):
            del self._order[bisect_left(self._order, turn)]
        if account in self.lines:
            first = self.lines[account][0]
            if turn and _priority(first) > turn.priority:  # it had chosen to stand back
                account.served = max(account.served, self._clock)
            place = self._start(first) + STEPS_AHEAD * self._rate(account) / account.terms.weight
            turn = _Turn(first.state is State.QUEUED, place, first.key, account, _priority(first))
            self._turns[account] = turn
            insort(self._order, turn)


def _priority(request: Request) -> int:
    return min(request.spec.priority, request.account.terms.max_priority)
