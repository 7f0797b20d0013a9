"""Reads the OTEL_* variables by the rules of OpenTelemetry's specification.

An empty one is unset, a name is known in any case, and a bad value is ignored with a warning. The
Python SDK keeps these rules for only some variables, so it is left an environment that needs none.
"""

import os
import re
from collections.abc import Collection
from importlib.metadata import entry_points

import structlog

log = structlog.get_logger()

_LARGEST = 2**31 - 1
_OTLP = "EXPORTER_OTLP_(TRACES_|METRICS_)?"

# By pattern of the variable's name, after OTEL_.
_ONE_OF = {
    f"SDK_DISABLED|{_OTLP}INSECURE": ("true", "false"),
    f"{_OTLP}PROTOCOL": ("grpc", "http/protobuf"),
    f"{_OTLP}COMPRESSION": ("none", "gzip", "deflate"),
    "METRICS_EXEMPLAR_FILTER": ("trace_based", "always_on", "always_off"),
}
_SOME_OF = {
    "TRACES_EXPORTER": ("otlp", "console", "none"),
    "METRICS_EXPORTER": ("otlp", "console", "prometheus", "none"),
}
_RANGES = {
    r"\w+_(COUNT|LENGTH)_LIMIT": (0, _LARGEST),
    r"BSP_MAX_\w+|BSP_SCHEDULE_DELAY|METRIC_EXPORT_INTERVAL": (1, _LARGEST),
    "(BSP|METRIC)_EXPORT_TIMEOUT": (1, _LARGEST),
    # A lower one was meant as seconds, which is how the Python SDK alone reads it.
    f"{_OTLP}TIMEOUT": (100, _LARGEST),
    "EXPORTER_PROMETHEUS_PORT": (0, 65535),
}


def tidy_environment() -> None:
    for variable in [name for name in os.environ if name.startswith("OTEL_")]:
        value = os.environ.pop(variable).strip()
        if value and (value := _understood(variable, value)):
            os.environ[variable] = value


def _understood(variable: str, value: str) -> str:
    """As much of the value as can be used, spelt as the SDK expects it."""
    name = variable.removeprefix("OTEL_")
    if name == "PROPAGATORS":
        installed = entry_points(group="opentelemetry_propagator").names
        return _known(variable, value.split(","), [*sorted(installed), "none"])
    if name in _SOME_OF:
        return _known(variable, value.split(","), _SOME_OF[name])
    if name.endswith("CONFIG_FILE"):
        return _ignore(variable, "This server reads only the other OTEL_* variables.")
    for pattern, choices in _ONE_OF.items():
        if re.fullmatch(pattern, name):
            return _known(variable, [value], choices)
    for pattern, (lowest, highest) in _RANGES.items():
        if re.fullmatch(pattern, name):
            return _number(variable, value, lowest, highest)
    return value


def _known(variable: str, words: list[str], choices: Collection[str]) -> str:
    given = dict.fromkeys(word.strip().lower() for word in words if word.strip())
    for word in given:
        if word not in choices:
            _ignore(variable, f"{word!r} is not one of {', '.join(choices)}.")
    return ",".join(word for word in given if word in choices)


def _number(variable: str, value: str, lowest: int, highest: int) -> str:
    if value == "0" and variable.endswith("_TIMEOUT"):  # which means no limit
        return str(highest)
    if re.fullmatch("[0-9]{1,10}", value) and lowest <= int(value) <= highest:
        return value
    kind = "milliseconds" if variable.endswith(("TIMEOUT", "DELAY", "INTERVAL")) else "an integer"
    return _ignore(variable, f"{value!r} is not {kind} from {lowest} to {highest}.")


def _ignore(variable: str, why: str) -> str:
    log.warning("ignored_setting", variable=variable, detail=why)
    return ""
