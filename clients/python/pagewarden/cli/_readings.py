"""Reads every replica's ledger again and again, and works out the rates between readings."""

import contextlib
import itertools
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
    rate = None
    if isinstance(earlier, Reading) and earlier.ledger.replica_id == ledger.replica_id:
        tokens = ledger.completion_tokens - earlier.ledger.completion_tokens
        if tokens >= 0 and now > earlier.taken_at:  # a restart puts the counter back
            rate = tokens / (now - earlier.taken_at)
    return Reading(ledger, now, rate)
