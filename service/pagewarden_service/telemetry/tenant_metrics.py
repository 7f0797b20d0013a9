"""The instruments that have a tenant's name as a label."""

from collections import Counter
from collections.abc import Callable, Iterable

from opentelemetry.metrics import CallbackOptions, Meter, Observation

from pagewarden.v1.inference_pb2 import CacheStatsResponse
from pagewarden_service.streaming.outcome import Outcome

MAX_NAMED_TENANTS = 100
OTHERS = "all others"  # no tenant's name has a space


class TenantMetrics:
    """A series lives as long as the process, so only the first tenants ever listed are named."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._named: set[str] = set()

        def counter(name: str, unit: str, text: str) -> Callable[..., None]:
            return meter.create_counter(f"pagewarden.tenant.{name}", unit, text).add

        self._requests = counter("requests", "{request}", "Requests that were admitted or queued")
        self._refusals = counter("refusals", "{request}", "Calls that ended with CACHE_BUSY")
        self._waited = counter("queue_time", "s", "The requests' waits for admission, added up")
        self._tokens = counter("tokens", "{token}", "Tokens of requests that have ended")

    def name(self, tenants: Iterable[str]) -> None:
        """Starts their series, since one that first appears above 0 shows no increase."""
        for tenant in tenants:
            if len(self._named) < MAX_NAMED_TENANTS:
                self._named.add(tenant)
            self._add(tenant, requests=0, waited=0, prompt=0, output=0)
            self._refusals(0, {"tenant": self._label(tenant)})

    def count_refusal(self, tenant: str) -> None:
        if tenant:
            self._refusals(1, {"tenant": self._label(tenant)})

    def count_request(self, tenant: str, outcome: Outcome) -> None:
        if tenant and (request := outcome.request):
            prompt = 0 if request.admitted_at is None else len(request.spec.prompts[0])
            self._add(tenant, 1, outcome.queue_seconds, prompt, outcome.completion_tokens)

    def watch(self, stats: Callable[[], CacheStatsResponse | None]) -> None:
        """`stats` is called from the exporters' threads."""

        def gauge(name: str, unit: str, text: str, field: str) -> None:
            def observe(options: CallbackOptions) -> Iterable[Observation]:
                sums: Counter[str] = Counter()
                for each in now.tenants if (now := stats()) else ():
                    sums[self._label(each.tenant)] += getattr(each, field)
                return [Observation(value, {"tenant": label}) for label, value in sums.items()]

            self._meter.create_observable_gauge(f"pagewarden.tenant.{name}", [observe], unit, text)

        gauge("pages", "{page}", "Used and reserved", "pages")
        gauge("running", "{request}", "Holding pages", "running_requests")
        gauge("queued", "{request}", "Waiting for pages", "queued_requests")

    def _add(self, tenant: str, requests: int, waited: float, prompt: int, output: int) -> None:
        labels = {"tenant": self._label(tenant)}
        self._requests(requests, labels)
        self._waited(waited, labels)
        self._tokens(prompt, labels | {"type": "prompt"})
        self._tokens(output, labels | {"type": "output"})

    def _label(self, tenant: str) -> str:
        return tenant if tenant in self._named else OTHERS
