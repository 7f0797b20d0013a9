"""Checks each tenant's limits and share, from the steps that ran and the requests' leases."""

from collections import Counter, defaultdict
from itertools import permutations

from pagewarden_engine.scheduling.accounts import Terms
from pagewarden_engine.scheduling.fair_queue import STEPS_AHEAD, STEPS_PER_PRIORITY
from pagewarden_engine.scheduling.request import State
from pagewarden_engine.scheduling.waiting import MAX_OVERTAKES
from tests.simulation.auditor import pages_taken

WAITING = (State.QUEUED, State.PAUSED)


class TenantAuditor:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._config = scheduler.config
        self._terms = defaultdict(Terms)
        self._pages, self._places, self._queued = (
            Counter(),
            Counter(),
            Counter(),
        )  # at the last check
        self._service = Counter()  # tokens, over the weight
        self._lowest_leads = {}  # of one tenant over another, for as long as both have waited
        self._levels = defaultdict(set)  # the priorities that have counted for each

    def note_reload(self, terms, requests):
        busy = {each.spec.tenant for each in requests if each.state is not State.SETTLED}
        self._terms = defaultdict(Terms, {name: self._terms[name] for name in busy} | terms)
        self._lowest_leads.clear()

    def count_step(self, computed, requests):
        """A tenant uses its tokens, and the pages beyond its sequences' even part of the pool."""
        for tenant, admitted in _by_tenant(each for each in requests if each.lease).items():
            part = pages_taken(admitted) / self._config.total_pages * self._config.max_running
            beyond = max(part - sum(each.spec.sequences for each in admitted), 0)
            self._service[tenant] += (computed[tenant] + beyond) / self._terms[tenant].weight

    def check(self, requests, is_open):
        admitted = _by_tenant(each for each in requests if each.lease)
        waiting = _by_tenant(each for each in requests if each.state in WAITING)
        assert all(each.overtaken <= MAX_OVERTAKES for each in requests), "passed too often"
        self._check_limits(admitted, waiting)
        self._check_shares(waiting)
        if is_open:
            self._check_for_idle_room(admitted, waiting)

    def check_refusal(self, spec, cause, queued):
        lengths = Counter(each.spec.tenant for each in queued)
        if cause == "tenant_queue_full":
            assert lengths[spec.tenant] >= self._terms[spec.tenant].max_queue
        elif cause == "tenant_share":
            assert self._is_limited(spec.tenant)
        elif cause == "queue_full" and all(each.state is State.QUEUED for each in queued):
            assert len(queued) >= self._config.max_queue
            assert lengths[spec.tenant] + 1 >= max(lengths.values(), default=0), "a quiet one loses"

    def check_displaced(self, displaced, newcomer, queued):
        lengths = Counter(each.spec.tenant for each in queued)
        assert len(queued) >= self._config.max_queue
        assert lengths[displaced.spec.tenant] == max(lengths.values())
        assert lengths[displaced.spec.tenant] > lengths[newcomer.tenant]

    def _check_limits(self, admitted, waiting):
        """A reload may leave a tenant past a limit, but it then gets no more."""
        pages = Counter({tenant: pages_taken(each) for tenant, each in admitted.items()})
        for tenant, account in self._scheduler.waiting.accounts.items():
            assert account.pages == pages[tenant], "a tenant's pages are miscounted"
        for tenant in pages - self._pages:
            assert pages[tenant] <= self._max_pages(tenant) or len(admitted[tenant]) == 1
        places = Counter({t: sum(r.spec.sequences for r in each) for t, each in admitted.items()})
        for tenant in places - self._places:
            assert places[tenant] <= self._max_places(tenant) or len(admitted[tenant]) == 1
        queued = Counter(
            each.spec.tenant
            for line in waiting.values()
            for each in line
            if each.state is State.QUEUED
        )
        for tenant in queued - self._queued:
            most = self._terms[tenant].max_queue
            assert most is None or queued[tenant] <= most
        self._pages, self._places, self._queued = pages, places, queued

    def _check_shares(self, waiting):
        """While two tenants both wait, neither gains more than a bounded lead over the other."""
        for tenant, line in waiting.items():
            most = self._terms[tenant].max_priority
            self._levels[tenant].update(min(each.spec.priority, most) for each in line)
        leads = {}
        for one, other in permutations(waiting, 2):
            if not self._is_limited(other):
                now = self._service[one] - self._service[other], self._service[other]
                lead, had = leads[one, other] = min(now, self._lowest_leads.get((one, other), now))
                complaint = "is starved" if had == self._service[other] else "gets too little"
                assert now[0] - lead <= self._slack(one, other), f"tenant {other} {complaint}"
        self._lowest_leads = leads

    def _slack(self, *pair):
        """What the whole server does in the steps that turns look ahead, and half as many again."""
        levels = set().union(*(self._levels[tenant] for tenant in pair))
        steps = sum(1.5 * STEPS_AHEAD / self._terms[tenant].weight for tenant in pair)
        steps += 2 * STEPS_PER_PRIORITY * (max(levels) - min(levels))
        return steps * self._config.max_running

    def _check_for_idle_room(self, admitted, waiting):
        """Room may be kept for a request that does not fit yet, and for nothing else."""
        available = self._scheduler.ledger.available
        spare = self._config.max_running - sum(
            each.spec.sequences for requests in admitted.values() for each in requests
        )
        all_fit = all(
            each.required_pages <= available and each.spec.sequences <= spare
            for line in waiting.values()
            for each in line
        )
        for tenant, line in waiting.items() if all_fit else ():
            most = self._pages[tenant] + max(each.required_pages for each in line)
            places = self._places[tenant] + max(each.spec.sequences for each in line)
            is_held = most > self._max_pages(tenant) or places > self._max_places(tenant)
            assert is_held, "room stands idle while a request waits"

    def _is_limited(self, tenant):
        return self._terms[tenant].max_share < 1 or self._terms[tenant].max_running

    def _max_places(self, tenant):
        return self._terms[tenant].max_running or self._config.max_running

    def _max_pages(self, tenant):
        return max(int(self._terms[tenant].max_share * self._config.total_pages + 1e-9), 1)


def _by_tenant(requests):
    found = defaultdict(list)
    for each in requests:
        found[each.spec.tenant].append(each)
    return dict(found)
