from collections import Counter

import pytest

from pagewarden_engine.errors import BusyCause, InvariantError
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.scheduling.accounts import Account
from pagewarden_engine.scheduling.admission import Admission
from pagewarden_engine.scheduling.fair_queue import FairQueue
from pagewarden_engine.scheduling.leases import Leases
from pagewarden_engine.scheduling.ledger import Ledger
from pagewarden_engine.scheduling.scheduler import Scheduler
from pagewarden_engine.scheduling.sequence import TokenSequence
from pagewarden_engine.scheduling.states import States
from tests.simulation.world import CROWDED_EVERY, simulate


def test_the_ledger_balances_after_every_step_and_every_stream_is_right():
    seen = sum(map(simulate, range(300)), Counter())
    # A history that no longer reaches these would pass without proving anything.
    for event in (
        *("ended", "too_big", "no_wait", "queue_full", "queue_timeout", "would_be_late"),
        *("evicted", "cached_tokens", "crashes", "resumed", "at_fault", "guesses"),
        *("cancel_queued", "cancel_running", "cancel_paused", "cancel_ending"),
        *("rolled", "rolled_and_resumed", "scored"),
        *("reloads", "displaced", "tenant_share", "tenant_queue_full"),
        *("cached_with_windows", "cached_with_states"),
        *("right_guesses_with_states", "right_guesses_of_a_model"),
    ):
        assert seen[event] > 0, event


def cached_hits_are_free(original, ledger, required, hits):
    return required - len(list(hits))


def eviction_leaves_the_index(original, ledger):
    page, _ = ledger._cached.popitem(last=False)
    del ledger._digest_by_page[page]
    return page


def a_pinned_page_stays_evictable(original, ledger, lease, hits, **kind):
    were_cached = [page for page in hits if page in ledger._cached]
    original(ledger, lease, hits, **kind)
    ledger._cached.update(dict.fromkeys(were_cached))


def settling_keeps_the_reservation(original, ledger, lease):
    lease.reserved = 0
    return original(ledger, lease)


def the_index_survives_a_crash(original, ledger):
    pass


def pages_return_before_their_step_does(original, scheduler, request, now):
    request.last_step = 0
    original(scheduler, request, now)


def a_digest_ignores_earlier_pages(original, sequence, index):
    start = index * sequence.page_size
    return sequence._root + sequence.tokens[start : start + sequence.page_size].tobytes()


def a_digest_ignores_the_scope(original, sequence, tokens, cache_scope, *others):
    original(sequence, tokens, b"", *others)


def a_roll_counts_on_a_shared_page_coming_free(original, ledger, page):
    return 0


def weights_are_ignored(original, account, tokens):
    account.served += tokens


def an_idle_tenant_saves_up(original, queue, account):
    pass


def priority_counts_between_tenants(original, queue, request):
    return request.account.served - request.spec.priority


def a_share_is_no_limit(original, leases, request):
    return False


def a_share_holds_back_other_tenants(original, admission):
    first = next(admission.waiting.in_turn(), None)
    return iter(()) if first and admission._leases.is_over_share(first[0]) else original(admission)


def a_full_queue_refuses_whoever_comes(original, admission, newcomer):
    if original(admission, newcomer):
        raise admission.refusal(newcomer, BusyCause.QUEUE_FULL)


def a_window_lets_go_too_soon(original, cache, entry, group):
    return min(original(cache, entry, group) + bool(group.window), entry)


def a_guess_overwrites_the_state(original, states, *span, is_guess):
    return original(states, *span, is_guess=False)


def a_reused_page_counts_as_drafted(original, ledger, lease, **kind):
    drafted = ledger.drafted.copy()
    page = original(ledger, lease, **kind)
    ledger.drafted |= drafted
    return page


PLANTED_BUGS = [
    (CacheSpec, "first_seen", a_window_lets_go_too_soon),
    (States, "advance", a_guess_overwrites_the_state),
    (Ledger, "draw", a_reused_page_counts_as_drafted),
    (Account, "charge", weights_are_ignored),
    (FairQueue, "catch_up", an_idle_tenant_saves_up),
    (FairQueue, "_start", priority_counts_between_tenants),
    (Leases, "is_over_share", a_share_is_no_limit),
    (Admission, "_contenders", a_share_holds_back_other_tenants),
    (Admission, "_find_place", a_full_queue_refuses_whoever_comes),
    (Ledger, "cost", cached_hits_are_free),
    (Ledger, "_evict", eviction_leaves_the_index),
    (Ledger, "pin", a_pinned_page_stays_evictable),
    (Ledger, "settle", settling_keeps_the_reservation),
    (Ledger, "forget_contents", the_index_survives_a_crash),
    (Ledger, "_stand_ins", a_roll_counts_on_a_shared_page_coming_free),
    (Scheduler, "_end", pages_return_before_their_step_does),
    (TokenSequence, "digest", a_digest_ignores_earlier_pages),
    (TokenSequence, "__init__", a_digest_ignores_the_scope),
]


@pytest.mark.parametrize(
    ("owner", "method", "bug"), PLANTED_BUGS, ids=[bug.__name__ for *_, bug in PLANTED_BUGS]
)
def test_a_planted_bug_is_caught_and_its_seed_is_printed(monkeypatch, owner, method, bug):
    original = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *given, **named: bug(original, *given, **named))
    # Only a bug in the shares needs the long contests.
    seeds = range(0, 300, CROWDED_EVERY) if owner in (Account, FairQueue) else range(1, 300)
    with pytest.raises((AssertionError, InvariantError), match=r"Simulation seed \d+"):
        list(map(simulate, seeds))
