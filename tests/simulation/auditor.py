"""Checks the ledger against a count of its own, made from the requests' leases."""

from collections import Counter

from pagewarden_engine.scheduling.request import State


def pages_taken(admitted):
    """At worst, every request that can roll trades in its pages while the others keep theirs."""
    for_good = {page for r in admitted if not r.spec.may_roll for page in r.lease.pages}
    rolling = sum(len(r.lease.pages) for r in admitted if r.spec.may_roll)
    return len(for_good) + rolling + sum(r.lease.reserved for r in admitted)


class Auditor:
    def __init__(self, scheduler):
        self._scheduler = scheduler
        self._written_for = {}  # page: cache scope

    def check_books(self, requests):
        """`requests` are all that have been submitted and not yet seen to settle."""
        ledger, config = self._scheduler.ledger, self._scheduler.config
        admitted = [r for r in requests if r.state in (State.RUNNING, State.ENDING)]
        assert all(r.lease is None for r in requests if r not in admitted)
        held = Counter(page for r in admitted for page in r.lease.pages)
        free, cached = ledger._free, ledger._cached

        assert sorted([*held, *free, *cached]) == list(range(config.total_pages)), "pages add up"
        assert (ledger.used, ledger.free, ledger.cached) == (len(held), len(free), len(cached))
        assert ledger._holders == held
        assert ledger.reserved == pages_taken(admitted) - len(held)
        assert 0 <= ledger.reserved <= len(free) + len(cached), "every promise can be kept"
        published = set(ledger._page_by_digest.values())
        assert set(cached) <= published
        assert published.isdisjoint(free)
        for request in admitted:
            promised = len(request.lease.pages) + request.lease.reserved
            assert promised <= request.required_pages
            assert promised == request.required_pages or config.overcommit > 1
            if request.spec.rolling:
                window_pages = -(-request.spec.rolling.window // config.cache.page_size)
                assert promised <= request.spec.sequences * window_pages

        assert sum(r.spec.sequences for r in admitted) <= config.max_running
        assert sum(r.state is State.QUEUED for r in requests) <= config.max_queue

    def check_step(self, tables, requests):
        """Called as a step runs, which is later than it was planned. Returns tokens by tenant."""
        size = self._scheduler.config.cache.page_size
        holders = {}
        for request in requests:
            for page in request.lease.pages if request.lease else ():
                holders.setdefault(page, []).append(request)
        published = set(self._scheduler.ledger._page_by_digest.values())

        written, computed = set(), Counter()
        for start, end, table in tables:
            slots = {(table[position // size], position % size) for position in range(start, end)}
            assert written.isdisjoint(slots), "two sequences write one slot"
            written |= slots
            reads, writes = table[: start // size], table[start // size :]
            owner = holders.get(writes[0], [None])[0]
            for page in writes:
                assert holders.get(page) == [owner], "a step writes a page that is not its own"
                assert page not in published, "a step writes a published page"
                self._written_for[page] = owner.spec.cache_scope
            for page in reads:
                assert owner in holders.get(page, ()), "a step reads a page that it does not hold"
                assert self._written_for[page] == owner.spec.cache_scope, "scopes share a page"
            computed[owner.spec.tenant] += end - start
        return computed
