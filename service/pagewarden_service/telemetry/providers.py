"""Sets up OpenTelemetry from the standard OTEL_* variables, and flushes it within a deadline."""

import os
import re
import threading
import time
from importlib import import_module
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from prometheus_client import CollectorRegistry

from pagewarden_engine.errors import StartupError
from pagewarden_service import SERVER_VERSION

FLUSH_SECONDS = 2.0

_SCOPE = "pagewarden"
_HEADER = re.compile(r"\s*[\w!#$%&*+.^`|~-]+\s*=[ !#-:<-\[\]-~]*", re.ASCII)
_PROTOCOLS = {"grpc": "grpc", "http/protobuf": "http"}
_EXPORTERS = {
    "TRACES": ("trace_exporter", "OTLPSpanExporter"),
    "METRICS": ("metric_exporter", "OTLPMetricExporter"),
}


class Providers:
    """Export runs on background threads with bounded queues, so a dead collector stalls nothing."""

    def __init__(self, replica_id: str, *, prometheus: bool) -> None:
        self.registry = CollectorRegistry()
        self.tracer: trace.Tracer = trace.NoOpTracer()
        self.meter: metrics.Meter = metrics.NoOpMeter(_SCOPE)
        self._providers: list[TracerProvider | MeterProvider] = []
        try:
            self._start(replica_id, prometheus)
        except StartupError:
            raise
        except Exception as error:  # the exporters raise classes of their own
            raise StartupError(f"An OTEL_* variable has a bad value: {error}") from None

    def _start(self, replica_id: str, prometheus: bool) -> None:
        ours = {
            "service.name": "pagewarden",
            "service.version": SERVER_VERSION,
            "service.instance.id": replica_id,
        }
        resource = Resource.create(ours).merge(OTELResourceDetector().detect())

        if exporter := _otlp_exporter("TRACES"):
            tracing = TracerProvider(resource=resource, shutdown_on_exit=False)
            tracing.add_span_processor(BatchSpanProcessor(exporter))
            self.tracer = tracing.get_tracer(_SCOPE, SERVER_VERSION)
            self._providers.append(tracing)

        readers: list[MetricReader] = []
        if exporter := _otlp_exporter("METRICS"):
            readers.append(PeriodicExportingMetricReader(exporter))
        if prometheus:
            readers.append(PrometheusMetricReader(registry=self.registry, scope_info_enabled=False))
        if readers:
            metering = MeterProvider(readers, resource, shutdown_on_exit=False)
            self.meter = metering.get_meter(_SCOPE, SERVER_VERSION)
            self._providers.append(metering)

    def flush(self) -> None:
        """The SDK's own shutdown can wait far longer, so it runs on threads that we can abandon."""
        deadline = time.monotonic() + FLUSH_SECONDS
        threads = [threading.Thread(target=each.shutdown, daemon=True) for each in self._providers]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))


def _otlp_exporter(signal: str) -> Any:
    """None if the signal has no endpoint or is switched off."""

    def setting(name: str) -> tuple[str, str]:
        variable = f"OTEL_EXPORTER_OTLP_{signal}_{name}"
        variable = variable if os.environ.get(variable) else f"OTEL_EXPORTER_OTLP_{name}"
        return variable, os.environ.get(variable, "").strip()

    kind = os.environ.get(f"OTEL_{signal}_EXPORTER", "").strip() or "otlp"
    if kind not in ("otlp", "none"):
        raise StartupError(f"OTEL_{signal}_EXPORTER must be otlp or none, not {kind!r}.")
    if kind == "none" or not setting("ENDPOINT")[1]:
        return None
    for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"):
        variable, path = setting(name)
        if path and not os.access(path, os.R_OK):
            raise StartupError(f"{variable} names a file that cannot be read.")
    # The library would log a malformed header, which is usually a credential.
    variable, headers = setting("HEADERS")
    if not all(_HEADER.fullmatch(each) for each in headers.split(",") if each.strip()):
        raise StartupError(f"{variable} must be name=value pairs, separated by commas.")
    variable, protocol = setting("PROTOCOL")
    if (package := _PROTOCOLS.get(protocol or "grpc")) is None:
        raise StartupError(f"{variable} must be grpc or http/protobuf, not {protocol!r}.")
    module, name = _EXPORTERS[signal]
    return getattr(import_module(f"opentelemetry.exporter.otlp.proto.{package}.{module}"), name)()
