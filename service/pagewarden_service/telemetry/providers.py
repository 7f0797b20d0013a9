"""Sets up OpenTelemetry from the standard OTEL_* variables, and flushes it within a deadline.

The SDK and the Prometheus library are imported where they are used. Most servers export nothing,
and should not pay for them at each start.
"""

import os
import threading
import time
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

import structlog
from opentelemetry import metrics, trace

from pagewarden_engine.errors import StartupError
from pagewarden_service import SERVER_VERSION
from pagewarden_service.flag_types import Address
from pagewarden_service.telemetry import exporters
from pagewarden_service.telemetry.variables import tidy_environment

if TYPE_CHECKING:
    from opentelemetry.sdk.resources import Resource
    from prometheus_client import CollectorRegistry

log = structlog.get_logger()

FLUSH_SECONDS = 2.0

_SCOPE = "pagewarden"


class Providers:
    """Export runs on background threads with bounded queues, so a dead collector stalls nothing."""

    def __init__(self, replica_id: str, *, prometheus: bool) -> None:
        """`prometheus` says that the caller serves `registry`, whatever the variables say."""
        self.tracer: trace.Tracer = trace.NoOpTracer()
        self.meter: metrics.Meter = metrics.NoOpMeter(_SCOPE)
        self._replica_id = replica_id
        self._shutdowns: list[Callable[[], None]] = []
        tidy_environment()
        try:
            self._start(prometheus)
        except StartupError:
            raise
        except Exception as error:  # the exporters raise classes of their own
            raise StartupError(f"An OTEL_* variable has a bad value: {error}") from None

    @cached_property
    def registry(self) -> "CollectorRegistry":
        from prometheus_client import CollectorRegistry

        return CollectorRegistry()

    def flush(self) -> None:
        """The SDK's own shutdown can wait far longer, so it runs on threads that we can abandon."""
        deadline = time.monotonic() + FLUSH_SECONDS
        threads = [threading.Thread(target=each, daemon=True) for each in self._shutdowns]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _start(self, prometheus: bool) -> None:
        import_module("opentelemetry.propagate")  # now, and not in the first call
        # Removed, because the SDK would also empty the /metrics that a flag has asked for.
        disabled = os.environ.pop("OTEL_SDK_DISABLED", "") == "true"
        for_traces = [] if disabled else exporters.chosen("TRACES")
        for_metrics = [] if disabled else exporters.chosen("METRICS")
        if span_exporters := exporters.pushing("TRACES", for_traces):
            self._start_tracing(span_exporters)
        metric_exporters = exporters.pushing("METRICS", for_metrics)
        is_scraped = prometheus or "prometheus" in for_metrics
        if metric_exporters or is_scraped:
            self._start_metering(metric_exporters, is_scraped)
        if is_scraped and not prometheus:
            self._serve_registry()

    @cached_property
    def _resource(self) -> "Resource":
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource

        ours = {
            "service.name": "pagewarden",
            "service.version": SERVER_VERSION,
            "service.instance.id": self._replica_id,
        }
        return Resource.create(ours).merge(OTELResourceDetector().detect())

    def _start_tracing(self, span_exporters: list[Any]) -> None:
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        # The SDK refuses a batch that is longer than the queue, even its default one.
        batch = min(
            int(os.environ.get("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)),
            int(os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE", 2048)),
        )
        provider = TracerProvider(resource=self._resource, shutdown_on_exit=False)
        for exporter in span_exporters:
            processor = BatchSpanProcessor(exporter, max_export_batch_size=batch)
            provider.add_span_processor(processor)
            self._shutdowns.append(processor.shutdown)
        self.tracer = provider.get_tracer(_SCOPE, SERVER_VERSION)

    def _start_metering(self, metric_exporters: list[Any], is_scraped: bool) -> None:
        from opentelemetry.sdk.metrics import MeterProvider
        from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader

        readers: list[MetricReader] = [*map(PeriodicExportingMetricReader, metric_exporters)]
        self._shutdowns += [reader.shutdown for reader in readers]
        if is_scraped:
            from opentelemetry.exporter.prometheus import PrometheusMetricReader

            readers.append(PrometheusMetricReader(registry=self.registry, scope_info_enabled=False))
        provider = MeterProvider(readers, self._resource, shutdown_on_exit=False)
        self.meter = provider.get_meter(_SCOPE, SERVER_VERSION)

    def _serve_registry(self) -> None:
        from prometheus_client import start_http_server

        host = os.environ.get("OTEL_EXPORTER_PROMETHEUS_HOST", "localhost")
        port = int(os.environ.get("OTEL_EXPORTER_PROMETHEUS_PORT", 9464))
        try:
            server, _ = start_http_server(port, host, self.registry)
        except OSError as error:
            raise StartupError(
                f"OTEL_METRICS_EXPORTER=prometheus cannot listen at {Address(host, port)}: "
                f"{error.strerror}. Set OTEL_EXPORTER_PROMETHEUS_HOST or _PORT."
            ) from None
        log.info("serving_metrics", metrics_address=str(Address(host, server.server_port)))
