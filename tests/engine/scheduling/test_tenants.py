"""Shares, limits and retry delays, on the scheduler's own clock."""

import random
from collections import Counter
from contextlib import suppress
from itertools import count

import pytest

from pagewarden_engine.errors import CacheBusyError, ExceedsCapacityError
from pagewarden_engine.protocol.options import SamplingOptions
from pagewarden_engine.scheduling.accounts import Terms
from pagewarden_engine.scheduling.request import State
from tests.engine.scheduling.rig import Rig

HIGHEST = 2**31 - 1
_tokens = count(100)


def fresh(length):
    return [next(_tokens) for _ in range(length)]


def rig_with(terms, **sizes):
    rig = Rig(**sizes)
    rig.scheduler.set_terms(terms, 0)
    return rig


def saturate(rig, shapes, steps):
    """Keeps four requests of each tenant waiting. Returns the tokens that each generates."""
    accounts = {tenant: rig.scheduler.waiting.account(tenant) for tenant in shapes}
    before = Counter({tenant: each.completion_tokens for tenant, each in accounts.items()})
    for _ in range(steps):
        for tenant, (prompt, budget, options) in shapes.items():
            while len(rig.scheduler.waiting.lines.get(accounts[tenant], ())) < 4:
                rig.submit(fresh(prompt), budget, tenant=tenant, **options)
        rig.step()
    return Counter({tenant: each.completion_tokens for tenant, each in accounts.items()}) - before


def cause_of(submit, *arguments, **options):
    with pytest.raises(CacheBusyError) as raised:
        submit(*arguments, **options)
    return raised.value.cause


@pytest.mark.parametrize("limit", [{"max_running": 4}, {"total_pages": 24}], ids=str)
@pytest.mark.parametrize("quiet_prompt", [2, 20], ids=["small", "larger than the flood's"])
def test_a_quiet_tenant_waits_no_longer_than_one_request_of_a_flood_runs(limit, quiet_prompt):
    rig, flood, quiet = Rig(max_queue=16, **limit), [], []
    while len(quiet) <= 20:
        for _ in range(2):  # ten times what it can serve
            with suppress(CacheBusyError):
                flood.append(rig.submit(fresh(4), 20, tenant="flood", priority=HIGHEST))
        if rig.now > 30 and (not quiet or rig.now > (quiet[-1].settled_at or rig.now) + 40):
            quiet.append(rig.submit(fresh(quiet_prompt), 20, tenant="quiet"))
        rig.step()
    runs = [each.settled_at - each.admitted_at for each in flood if each.choices[0].finish]
    assert all(each.choices[0].finish for each in quiet[:20])
    assert 0 < max(each.queue_time for each in quiet) <= max(runs)


@pytest.mark.parametrize(
    "sizes", [{"max_running": 1}, {"max_running": 16, "total_pages": 256}, {"total_pages": 30}]
)
def test_saturating_tenants_get_tokens_by_their_weights(sizes):
    rig = rig_with({"a": Terms(weight=2)}, **sizes)
    got = saturate(rig, {"a": (4, 20, {}), "b": (4, 20, {"priority": HIGHEST})}, 2000)
    assert got["a"] / got["b"] == pytest.approx(2, rel=0.05)


def test_long_answers_and_long_prompts_get_no_more_than_short_ones():
    rig = Rig(total_pages=1024, max_running=4)
    got = saturate(rig, {"short": (1, 10, {}), "long": (1, 100, {}), "reader": (91, 10, {})}, 4000)
    assert got["long"] == pytest.approx(got["short"], rel=0.1)
    assert got["reader"] * 10 == pytest.approx(got["short"], rel=0.1)


def test_pages_that_are_reserved_and_never_used_are_charged():
    rig, stops = Rig(total_pages=64), {"sampling": SamplingOptions(stop_ids=frozenset({0}))}
    got = saturate(rig, {"tight": (1, 15, stops), "loose": (1, 63, stops)}, 3000)
    assert got["tight"] / got["loose"] == pytest.approx(4, rel=0.15)


def test_a_tenant_neither_owes_for_an_idle_server_nor_saves_up():
    rig, shape = Rig(max_running=4), (1, 10, {})
    saturate(rig, {"early": shape}, 2000)
    got = saturate(rig, {"early": shape, "late": shape}, 200)
    assert got["early"] == pytest.approx(got["late"], rel=0.2)


def test_a_tenant_does_not_owe_for_its_last_request_to_an_idle_server():
    rig = Rig(total_pages=512, max_running=2)
    rig.submit(fresh(1000), tenant="quiet")
    rig.finish()
    saturate(rig, {"flood": (1, 20, {})}, 5)
    quiet = rig.submit([1], tenant="quiet")
    saturate(rig, {"flood": (1, 20, {})}, 20)
    assert quiet.admitted_at


def test_a_tenant_saves_up_nothing_by_parking_a_request_at_a_low_priority():
    rig, shape = Rig(max_running=4), (1, 10, {})
    saturate(rig, {"steady": shape}, 5)
    rig.submit([1], tenant="sly", priority=-1000)
    saturate(rig, {"steady": shape}, 1000)
    got = saturate(rig, {"steady": shape, "sly": shape}, 200)
    assert got["steady"] == pytest.approx(got["sly"], rel=0.2)


def test_a_request_that_must_wait_for_a_long_one_leaves_the_rest_of_the_server_in_use():
    rig = Rig(total_pages=256, max_running=8)
    rig.submit([1], 400, tenant="long")
    rig.step()
    large = rig.submit([2], 1000, tenant="large")
    got = saturate(rig, {"small": (1, 10, {})}, 400)
    assert got["small"] > 0.9 * 4 * 400
    assert large.admitted_at == 400


def test_a_tenant_may_be_held_to_some_of_the_running_places():
    rig = rig_with({"a": Terms(max_running=2)}, max_running=4)
    states = [rig.submit([1], tenant=tenant).state for tenant in "aaab"]
    assert states == [State.RUNNING, State.RUNNING, State.QUEUED, State.RUNNING]
    assert cause_of(rig.submit, [2], max_queue_time=0, tenant="a") == "tenant_share"


def test_a_tenant_with_nothing_running_gets_the_only_place_in_the_queue():
    rig = Rig(max_running=1, max_queue=1)
    _, waiting = (rig.submit([1], tenant="flood") for _ in range(2))
    assert rig.submit([1], tenant="quiet").state is State.QUEUED
    assert waiting.error.cause == cause_of(rig.submit, [1], tenant="flood") == "queue_full"


def test_a_tenant_saves_up_nothing_while_its_share_holds_it_back():
    rig, shape = rig_with({"held": Terms(max_share=0.05)}, max_running=8), (1, 10, {})
    saturate(rig, {"held": shape, "free": shape}, 2000)
    rig.scheduler.set_terms({"held": Terms()}, rig.now)
    got = saturate(rig, {"held": shape, "free": shape}, 200)
    assert got["held"] == pytest.approx(got["free"], rel=0.2)


@pytest.mark.parametrize(("max_priority", "first"), [(0, "low"), (5, "high")])
def test_priority_counts_against_other_tenants_up_to_max_priority(max_priority, first):
    rig = rig_with({"high": Terms(max_priority=max_priority)}, max_running=1)
    for _ in range(50):  # having been busy alone takes none of it away
        rig.submit(fresh(1), 40, tenant="high", priority=9)
        rig.finish()
    rig.submit(fresh(1), tenant="high", priority=9)
    waiting = [rig.submit([1], tenant="low"), rig.submit([2], tenant="high", priority=9)]
    rig.finish()
    assert min(waiting, key=lambda each: each.admitted_at).spec.tenant == first


def test_another_tenant_uses_room_that_the_first_in_turn_will_not_miss():
    rig = Rig(total_pages=16)
    rig.submit([1], 39, tenant="busy")
    rig.step()
    large = rig.submit([2], 59, tenant="quiet")
    brief, lasting = rig.submit([3], 7, tenant="busy"), rig.submit([4], 15, tenant="other")
    assert (brief.state, lasting.state) == (State.RUNNING, State.RUNNING)
    while rig.now < 30:
        rig.step()
    assert rig.submit([5], 15, tenant="busy").state is State.QUEUED  # it would still be running
    rig.finish()
    assert large.admitted_at == 39


def test_a_full_queue_refuses_the_last_of_the_tenant_with_most_in_it():
    rig = Rig(max_running=1, max_queue=4)
    flood = [rig.submit([1], tenant="flood", priority=level) for level in (0, 5, 1, 5, 5)]
    assert cause_of(rig.submit, [1], tenant="flood", priority=HIGHEST) == "queue_full"
    rig.submit([1], tenant="quiet")
    [refused] = [each for each in flood if each.error]
    assert (refused.spec.priority, refused.error.cause) == (1, "queue_full")
    rig.submit([1], tenant="quiet")
    assert cause_of(rig.submit, [1], tenant="quiet") == "queue_full"


def test_a_tenant_at_its_limits_is_told_so_and_holds_nobody_up():
    rig = rig_with({"a": Terms(max_share=0.25, max_queue=1)}, total_pages=64)
    with pytest.raises(ExceedsCapacityError) as raised:
        rig.submit([1], 64, tenant="a")
    assert (raised.value.total_pages, raised.value.budget_that_fits) == (16, 63)
    rig.submit([1], 39, tenant="a")
    assert cause_of(rig.submit, [2], 39, max_queue_time=0, tenant="a") == "tenant_share"
    held = rig.submit([2], 39, tenant="a")
    assert cause_of(rig.submit, [3], 39, tenant="a") == "tenant_queue_full"
    assert all(rig.submit([4], 19, tenant="b").state is State.RUNNING for _ in range(9))
    assert rig.submit([5], 3, tenant="a").state is State.RUNNING
    assert held.state is State.QUEUED


def test_a_prefix_that_a_tenant_shares_counts_once_against_its_share():
    rig = rig_with({"a": Terms(max_share=0.25)}, total_pages=64, step_tokens=64)
    rig.submit(range(41), 3, tenant="a")
    rig.step()
    assert all(rig.submit(range(41), 3, tenant="a").state is State.RUNNING for _ in range(5))


def test_a_share_that_is_lowered_ends_no_request():
    rig = Rig(total_pages=16)
    requests = [rig.submit(fresh(1), 39, tenant="a") for _ in range(3)]
    rig.scheduler.set_terms({"a": Terms(max_share=0.1)}, rig.now)
    rig.finish()
    assert [each.generated for each in requests] == [39] * 3


def test_overcommit_pauses_the_tenant_that_holds_most():
    rig = Rig(total_pages=28, overcommit=4)
    flood = [rig.submit(fresh(1), 31, tenant="flood") for _ in range(3)]
    quiet = rig.submit(fresh(1), 31, tenant="quiet")
    rig.finish()
    assert [each.pauses for each in (*flood, quiet)] == [0, 0, 1, 0]


def test_a_crowd_that_is_refused_at_once_is_not_told_to_return_at_once():
    rig = Rig(max_running=1)
    rig.submit([1], budget=4)
    rig.step(), rig.step(), rig.step()
    waits = []
    for _ in range(6):
        with pytest.raises(CacheBusyError) as raised:
            rig.submit([2], max_queue_time=0)
        waits.append(raised.value.estimated_wait)
    assert (waits[0], waits[-1]) == (1, 2)


def served(callers, steps, max_queue_time, **sizes):
    """Answers end long before their budgets. Returns the tokens, and the refusals."""
    rig, rng, refusals = Rig(total_pages=2048, max_running=4, **sizes), random.Random(0), 0
    due, requests = [0] * callers, [None] * callers
    while rig.now < steps:
        for caller, request in enumerate(requests):
            if request and request.generated >= request.spec.sampling.seed:
                rig.scheduler.stop_choice(request, request.choices[0], rig.now)
            if (not request or request.is_over) and due[caller] <= rig.now:
                options = {"sampling": SamplingOptions(seed=rng.randint(5, 55))}
                try:
                    requests[caller] = rig.submit(
                        [1], 1024, max_queue_time, has_stop_strings=True, **options
                    )
                except CacheBusyError as refusal:
                    due[caller] = rig.now + refusal.estimated_wait
                    refusals += 1
        if rig.scheduler.running:
            rig.step()
        else:
            rig.now += 1
    return rig.scheduler.totals.completion_tokens, refusals


@pytest.mark.parametrize(
    ("callers", "max_queue_time", "max_queue"), [(6, 0, 0), (16, 0, 0), (16, 999, 2), (64, 999, 8)]
)
def test_callers_that_obey_the_retry_delay_keep_the_server_busy(callers, max_queue_time, max_queue):
    tokens, refusals = served(callers, steps := 1500, max_queue_time, max_queue=max_queue)
    assert tokens >= 0.9 * 4 * steps
    assert refusals < callers * steps / 8  # they do not simply come back at once
