"""Reads every replica's ledger again and again, and works out the rates between readings."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from pagewarden._client import Client
from pagewarden.errors import PagewardenError
from pagewarden.v1.inference_pb2 import CacheStatsResponse


@dataclass(frozen=True, slots=True)
class Reading:
    ledger: CacheStatsResponse
    taken_at: float  # seconds on the monotonic clock
    tokens_per_second: float | None  # None until the same process has been read twice
    tenant_rates: dict[str, float]  # tokens a second, of each tenant that was in both readings

    @property
    def hit_rate(self) -> float | None:
        """The share of all prompt tokens so far that came from the cache."""
        ledger = self.ledger
        return ledger.cached_tokens / ledger.prompt_tokens if ledger.prompt_tokens else None


Readings = dict[str, Reading | PagewardenError]  # by address


def watch(client: Client, interval: float, timeout: float) -> Iterator[Readings]:
    replicas = client.replicas()
    readings: Readings = {}
    while True:
        started = time.monotonic()
        threads = ThreadPoolExecutor(len(replicas))
        earlier = [readings.get(address) for address in replicas]
        taken = threads.map(_read, replicas.values(), earlier, itertools.repeat(timeout))
        threads.shutdown(wait=False)  # Ctrl-C must not wait for a silent replica
        readings = dict(zip(replicas, taken, strict=True))
        yield readings
        time.sleep(max(0, started + interval - time.monotonic()))
        # A name stops resolving when its last replica goes, which their rows will show.
        with contextlib.suppress(PagewardenError):
            replicas = client.replicas()


def _read(
    replica: Client, earlier: Reading | PagewardenError | None, timeout: float
) -> Reading | PagewardenError:
    try:
        ledger = replica.cache_stats(timeout=timeout)
    except PagewardenError as error:
        return error
    now = time.monotonic()
    if not isinstance(earlier, Reading) or not _follows(earlier, ledger, now):
        return Reading(ledger, now, None, {})
    seconds = now - earlier.taken_at
    before = {each.tenant: each.completion_tokens for each in earlier.ledger.tenants}
    tenant_rates = {
        each.tenant: (each.completion_tokens - before[each.tenant]) / seconds
        for each in ledger.tenants
        if each.completion_tokens >= before.get(each.tenant, math.inf)
    }
    rate = (ledger.completion_tokens - earlier.ledger.completion_tokens) / seconds
    return Reading(ledger, now, rate, tenant_rates)


def _follows(earlier: Reading, ledger: CacheStatsResponse, now: float) -> bool:
    return (
        ledger.replica_id == earlier.ledger.replica_id
        and ledger.completion_tokens >= earlier.ledger.completion_tokens  # a restart puts it back
        and now > earlier.taken_at
    )
