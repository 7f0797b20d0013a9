"""Chooses and makes the exporters. Each is slow to import, so only a chosen one is."""

import os
import re
import sys
from importlib import import_module
from typing import Any, Literal, TypeAlias

from pagewarden_engine.errors import StartupError

Signal: TypeAlias = Literal["TRACES", "METRICS"]

_HEADER = re.compile(r"\s*[\w!#$%&*+.^`|~-]+\s*=[ !#-:<-\[\]-~]*", re.ASCII)
_COMPRESSIONS = {"none": "NoCompression", "gzip": "Gzip", "deflate": "Deflate"}
_OTLP_CLASSES = {
    "TRACES": ("trace_exporter", "OTLPSpanExporter"),
    "METRICS": ("metric_exporter", "OTLPMetricExporter"),
}
_CONSOLE_CLASSES = {
    "TRACES": ("opentelemetry.sdk.trace.export", "ConsoleSpanExporter"),
    "METRICS": ("opentelemetry.sdk.metrics.export", "ConsoleMetricExporter"),
}


def chosen(signal: Signal) -> list[str]:
    """With no word of an exporter or an endpoint there is none, since no collector may exist."""
    default = "otlp" if _otlp_setting(signal, "ENDPOINT")[1] else "none"
    return os.environ.get(f"OTEL_{signal}_EXPORTER", default).split(",")


def pushing(signal: Signal, names: list[str]) -> list[Any]:
    """The exporters, among those named, that send their data somewhere."""
    makers = {"otlp": _otlp, "console": _console}
    return [makers[name](signal) for name in names if name in makers]


def _console(signal: Signal) -> Any:
    module, name = _CONSOLE_CLASSES[signal]
    # A buffer of its own: if the reader stalled, the lock of sys.stdout would stop the process.
    out = os.fdopen(sys.stdout.fileno(), "w", closefd=False)
    return getattr(import_module(module), name)(out=out)


def _otlp(signal: Signal) -> Any:
    # To ignore one of these would be to export without the credentials or the trust it names.
    for name in ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"):
        variable, path = _otlp_setting(signal, name)
        if path and not os.access(path, os.R_OK):
            raise StartupError(f"{variable} names a file that cannot be read.")
    # The library would log a malformed header, which is usually a credential.
    variable, headers = _otlp_setting(signal, "HEADERS")
    if not all(_HEADER.fullmatch(each) for each in headers.split(",") if each.strip()):
        raise StartupError(f"{variable} must be name=value pairs, separated by commas.")

    package = "http" if _otlp_setting(signal, "PROTOCOL")[1] == "http/protobuf" else "grpc"
    file, name = _OTLP_CLASSES[signal]
    module = import_module(f"opentelemetry.exporter.otlp.proto.{package}.{file}")
    # Left to itself, the library reads the timeout as seconds, and over gRPC refuses "none".
    milliseconds = int(_otlp_setting(signal, "TIMEOUT")[1] or 10_000)
    compression = _COMPRESSIONS[_otlp_setting(signal, "COMPRESSION")[1] or "none"]
    return getattr(module, name)(
        timeout=milliseconds / 1000, compression=module.Compression[compression]
    )


def _otlp_setting(signal: Signal, name: str) -> tuple[str, str]:
    """The variable that applies, and its value. A signal's own comes before the general one."""
    own = f"OTEL_EXPORTER_OTLP_{signal}_{name}"
    variable = own if own in os.environ else f"OTEL_EXPORTER_OTLP_{name}"
    return variable, os.environ.get(variable, "")
