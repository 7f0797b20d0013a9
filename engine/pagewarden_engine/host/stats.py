"""Readings of the scheduler. They change nothing, so another thread may take them."""

from dataclasses import dataclass
from typing import NamedTuple

from pagewarden_engine.scheduling.accounts import Account
from pagewarden_engine.scheduling.scheduler import Scheduler


@dataclass(frozen=True, slots=True)
class Stats:
    """The ledger and the queue now, and counts since the start."""

    page_size: int
    page_tables: int
    total_pages: int
    free_pages: int
    cached_pages: int
    used_pages: int
    reserved_pages: int
    running_requests: int
    queued_requests: int
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    paused_requests: int
    evicted_pages: int
    worker_restarts: int
    drafted_tokens: int
    accepted_drafts: int


class TenantStats(NamedTuple):
    """One tenant's terms, and its part of the Stats."""

    tenant: str
    weight: float
    max_pages: int
    max_running: int
    max_queue: int
    max_priority: int
    pages: int
    running_requests: int
    queued_requests: int
    prompt_tokens: int
    completion_tokens: int


def stats_of(scheduler: Scheduler, worker_restarts: int) -> Stats:
    ledger, totals = scheduler.ledger, scheduler.totals
    return Stats(
        page_size=scheduler.config.cache.page_size,
        page_tables=scheduler.config.cache.tables,
        total_pages=ledger.total,
        free_pages=ledger.free,
        cached_pages=ledger.cached,
        used_pages=ledger.used,
        reserved_pages=ledger.reserved,
        running_requests=len(scheduler.running),
        queued_requests=len(scheduler.waiting),
        prompt_tokens=totals.prompt_tokens,
        cached_tokens=totals.cached_tokens,
        completion_tokens=totals.completion_tokens,
        paused_requests=totals.pauses,
        evicted_pages=ledger.evicted,
        worker_restarts=worker_restarts,
        drafted_tokens=totals.drafted_tokens,
        accepted_drafts=totals.accepted_drafts,
    )


def tenant_stats_of(scheduler: Scheduler, tenant: str) -> TenantStats:
    queue, config = scheduler.waiting, scheduler.config
    account = queue.accounts.get(tenant) or Account(terms=queue.terms_of(tenant))
    terms = account.terms
    own_queue = config.max_queue if terms.max_queue is None else terms.max_queue
    return TenantStats(
        tenant=tenant,
        weight=terms.weight,
        max_pages=terms.max_pages(config.total_pages),
        max_running=min(terms.max_running or config.max_running, config.max_running),
        max_queue=min(own_queue, config.max_queue),
        max_priority=terms.max_priority,
        pages=account.pages,
        running_requests=account.running,
        queued_requests=len(queue.lines.get(account, ())),
        prompt_tokens=account.prompt_tokens,
        completion_tokens=account.completion_tokens,
    )
