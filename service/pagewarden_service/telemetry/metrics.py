"""The instruments. Every label's values come from a bounded set, never from a caller."""

from collections.abc import Callable, Iterable, Mapping
from typing import TypeAlias

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from pagewarden.v1.inference_pb2 import CacheStatsResponse
from pagewarden_engine.errors import BusyCause
from pagewarden_service.errors import REASONS, ApiError
from pagewarden_service.streaming.outcome import Outcome
from pagewarden_service.telemetry.tenant_metrics import TenantMetrics

# In seconds. Each has the buckets that the GenAI conventions advise, and then reaches as far as our
# limits do: a request may queue for an hour. A GPU's tokens come sooner than their first bucket.
_DURATIONS = [0.01 * 2**power for power in range(21)]
_FIRST_TOKEN = [
    *(0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5),
    *(10 * 2**power for power in range(10)),
]
_PER_TOKEN = [
    *(0.001, 0.0025, 0.005, 0.0075),
    *(0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5),
    *(5 * 2**power for power in range(7)),
]

# Not "1", to which the Collector adds "_ratio" for Prometheus and the Python exporter nothing.
_RATIO = "ratio"

_Reading: TypeAlias = Callable[[CacheStatsResponse], float | dict[str, int]]


class Metrics:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.tenants = TenantMetrics(meter)

        def seconds(name: str, text: str, buckets: list[float]) -> Callable[..., None]:
            return meter.create_histogram(
                name, "s", text, explicit_bucket_boundaries_advisory=buckets
            ).record

        self._duration = seconds(
            "gen_ai.server.request.duration", "A Generate or Score call, in all", _DURATIONS
        )
        self._first_token = seconds(
            "gen_ai.server.time_to_first_token", "From arrival to the first token", _FIRST_TOKEN
        )
        self._per_token = seconds(
            "gen_ai.server.time_per_output_token", "A request's mean after the first", _PER_TOKEN
        )
        self._queue_time = seconds("pagewarden.queue.time", "The wait for admission", _DURATIONS)
        self._refusals = meter.create_counter(
            "pagewarden.refusals", "{request}", "Typed errors other than INTERNAL"
        )
        self._incidents = meter.create_counter(
            "pagewarden.incidents", "{request}", "Calls that ended with INTERNAL"
        )
        self._tool_calls = meter.create_counter(
            "pagewarden.tool_calls", "{call}", "Calls of tools that the model began"
        )
        self._reasoning_tokens = meter.create_counter(
            "pagewarden.reasoning_tokens", "{token}", "Output tokens that were sent as reasoning"
        )
        self._rolls = meter.create_counter(
            "pagewarden.rolls", "{roll}", "Times that an answer went on past its window"
        )
        self._scored_tokens = meter.create_counter(
            "pagewarden.scored_tokens", "{token}", "Tokens of continuations that Score has read"
        )
        # A series that first appears at 1 shows no increase, so each starts at 0.
        of_outputs = (self._tool_calls, self._reasoning_tokens, self._rolls, self._scored_tokens)
        for counter in (self._incidents, *of_outputs):
            counter.add(0)
        for reason in REASONS - {"INTERNAL", "CACHE_BUSY"}:
            self._refusals.add(0, {"reason": reason})
        for cause in BusyCause:
            self._refusals.add(0, {"reason": "CACHE_BUSY", "cause": cause.value})

    def count_error(self, error: ApiError, tenant: str) -> None:
        if error.reason == "CACHE_BUSY":
            self.tenants.count_refusal(tenant)
        if error.reason == "INTERNAL":
            self._incidents.add(1)
        else:
            cause = {"cause": error.metadata["cause"]} if "cause" in error.metadata else {}
            self._refusals.add(1, {"reason": error.reason, **cause})

    def record(self, outcome: Outcome, tenant: str) -> None:
        labels, request = outcome.operation_attributes, outcome.request
        failure = {} if outcome.name == "finished" else {"error.type": outcome.name}
        self._duration(outcome.ended_at - outcome.started_at, labels | failure)
        if request is None:
            return
        self._queue_time(outcome.queue_seconds)
        self.tenants.count_request(tenant, outcome)
        self._tool_calls.add(outcome.tool_calls)
        self._reasoning_tokens.add(outcome.reasoning_tokens)
        self._rolls.add(outcome.rolls)
        self._scored_tokens.add(outcome.scored_tokens)
        if request.first_token_at is not None:
            self._first_token(request.first_token_at - outcome.started_at, labels)
            if request.generated > 1:
                decoding = outcome.computed_until - request.first_token_at
                self._per_token(decoding / (request.generated - 1), labels)

    def watch(
        self,
        stats: Callable[[], CacheStatsResponse | None],
        is_ready: Callable[[], bool],
        failed_reloads: Callable[[], Mapping[str, bool]],
    ) -> None:
        """All are called from the exporters' threads. There are no stats until the model loads."""

        def reading(
            read: _Reading, label: str
        ) -> Callable[[CallbackOptions], Iterable[Observation]]:
            def observe(options: CallbackOptions) -> Iterable[Observation]:
                value = {} if (now := stats()) is None else read(now)
                if isinstance(value, dict):
                    return [Observation(count, {label: key}) for key, count in value.items()]
                return [Observation(value)]

            return observe

        def gauge(name: str, unit: str, text: str, read: _Reading) -> None:
            callbacks = [reading(read, "state")]
            self._meter.create_observable_gauge(f"pagewarden.{name}", callbacks, unit, text)

        def counter(name: str, unit: str, text: str, read: _Reading) -> None:
            callbacks = [reading(read, "type")]
            self._meter.create_observable_counter(f"pagewarden.{name}", callbacks, unit, text)

        gauge("cache.pages", "{page}", "Pages in each state", _pages)
        gauge("cache.reserved_pages", "{page}", "Promised, not drawn", lambda s: s.reserved_pages)
        gauge("cache.utilization", _RATIO, "Used and reserved pages, of all", _utilization)
        gauge("cache.hit_rate", _RATIO, "Prompt tokens from the cache, since the start", _hit_rate)
        gauge("requests.running", "{request}", "Holding pages", lambda s: s.running_requests)
        gauge("requests.queued", "{request}", "Waiting for pages", lambda s: s.queued_requests)
        counter("requests.paused", "{request}", "Pauses to recompute", lambda s: s.paused_requests)
        counter("cache.evictions", "{page}", "Cached pages reclaimed", lambda s: s.evicted_pages)
        counter("tokens", "{token}", "Tokens read and written", _tokens)
        counter("drafts", "{token}", "Tokens drafted by speculation", _drafts)
        counter("worker.restarts", "{restart}", "Workers replaced", lambda s: s.worker_restarts)
        self._meter.create_observable_gauge(
            "pagewarden.ready", [lambda _: [Observation(int(is_ready()))]], "", "1 while ready"
        )

        def reloads(options: CallbackOptions) -> Iterable[Observation]:
            return [Observation(int(bad), {"what": what}) for what, bad in failed_reloads().items()]

        self._meter.create_observable_gauge(
            "pagewarden.reload.failed", [reloads], "", "1 while a bad file leaves older settings"
        )


def _pages(stats: CacheStatsResponse) -> dict[str, int]:
    # Read beside the event loop, the three counts may be a moment apart. They must still add up.
    used = max(stats.total_pages - stats.free_pages - stats.cached_pages, 0)
    return {"free": stats.free_pages, "cached": stats.cached_pages, "used": used}


def _utilization(stats: CacheStatsResponse) -> float:
    return min((stats.used_pages + stats.reserved_pages) / stats.total_pages, 1.0)


def _hit_rate(stats: CacheStatsResponse) -> float:
    return stats.cached_tokens / max(stats.prompt_tokens, 1)


def _tokens(stats: CacheStatsResponse) -> dict[str, int]:
    return {
        "prompt": stats.prompt_tokens,
        "cached": stats.cached_tokens,
        "output": stats.completion_tokens,
    }


def _drafts(stats: CacheStatsResponse) -> dict[str, int]:
    rejected = max(stats.drafted_tokens - stats.accepted_drafts, 0)
    return {"accepted": stats.accepted_drafts, "rejected": rejected}
