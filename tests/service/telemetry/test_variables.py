"""The OTEL_* variables, by the rules of OpenTelemetry's specification."""

import os
import socket
import subprocess
import sys
from http.client import HTTPConnection

import pytest
from structlog.testing import capture_logs

from pagewarden_engine.errors import StartupError
from pagewarden_service.telemetry import exporters
from pagewarden_service.telemetry.providers import Providers
from tests.support.collector import Collector


@pytest.fixture
def collector():
    with Collector() as receiver:
        yield receiver


@pytest.fixture
def start(monkeypatch, collector):
    """Starts telemetry, records a span and a count, and returns it with the lines it logged."""
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)

    def start(**variables):
        for name, value in {"EXPORTER_OTLP_ENDPOINT": collector.endpoint, **variables}.items():
            monkeypatch.setenv(f"OTEL_{name}", value)
        with capture_logs() as lines:
            providers = Providers("replica", prometheus=False)
        providers.tracer.start_span("a_span").end()
        providers.meter.create_counter("a_count").add(1)
        return providers, lines

    return start


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, {"traces", "metrics"}),
        ({"METRICS_EXPORTER": "NONE"}, {"traces"}),
        ({"TRACES_EXPORTER": " None "}, {"metrics"}),
        ({"METRICS_EXPORTER": "otlp,console"}, {"traces", "metrics", "a_count"}),
        ({"TRACES_EXPORTER": "Console, otlp,"}, {"traces", "metrics", "a_span"}),
        ({"TRACES_EXPORTER": "console", "EXPORTER_OTLP_ENDPOINT": ""}, {"a_span"}),
        ({"SDK_DISABLED": "True", "TRACES_EXPORTER": "console"}, set()),
        ({"EXPORTER_OTLP_COMPRESSION": "none"}, {"traces", "metrics"}),
        ({"EXPORTER_OTLP_COMPRESSION": "GZIP"}, {"traces", "metrics"}),
        ({"EXPORTER_OTLP_PROTOCOL": "GRPC"}, {"traces", "metrics"}),
        ({"METRICS_EXEMPLAR_FILTER": "ALWAYS_OFF"}, {"traces", "metrics"}),
        ({"EXPORTER_OTLP_INSECURE": "", "EXPORTER_OTLP_COMPRESSION": ""}, {"traces", "metrics"}),
        ({"BSP_MAX_QUEUE_SIZE": "100"}, {"traces", "metrics"}),
        ({"METRIC_EXPORT_TIMEOUT": "0", "BSP_EXPORT_TIMEOUT": "0"}, {"traces", "metrics"}),
        ({"EXPORTER_OTLP_TIMEOUT": "0"}, {"traces", "metrics"}),
    ],
    ids=lambda each: str(sorted(each) if isinstance(each, set) else each),
)
def test_what_is_exported(start, collector, capfd, variables, expected):
    providers, lines = start(**variables)
    providers.flush()
    printed = capfd.readouterr().out
    arrived = {
        "traces": len(collector.spans()) == 1,
        "metrics": "a_count" in collector.metric_names(),
        "a_span": "a_span" in printed,
        "a_count": "a_count" in printed,
    }
    assert ({name for name in arrived if arrived[name]}, lines) == (expected, [])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TRACES_EXPORTER", "zipkin"),
        ("TRACES_EXPORTER", "prometheus,otlp"),
        ("METRICS_EXPORTER", "pigeon"),
        ("SDK_DISABLED", "1"),
        ("PROPAGATORS", "absent"),
        ("EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("EXPORTER_OTLP_TRACES_COMPRESSION", "zstd"),
        ("EXPORTER_OTLP_INSECURE", "yes"),
        ("EXPORTER_OTLP_TIMEOUT", "10"),
        ("METRICS_EXEMPLAR_FILTER", "sometimes"),
        ("SPAN_ATTRIBUTE_COUNT_LIMIT", "many"),
        ("ATTRIBUTE_VALUE_LENGTH_LIMIT", "-1"),
        ("BSP_MAX_QUEUE_SIZE", "0"),
        ("BSP_SCHEDULE_DELAY", "5s"),
        ("METRIC_EXPORT_INTERVAL", "-5"),
        ("CONFIG_FILE", "otel.yaml"),
    ],
)
def test_a_bad_value_is_ignored_with_a_warning(start, collector, name, value):
    providers, [line] = start(**{name: value})
    providers.flush()
    assert (line["log_level"], line["variable"]) == ("warning", f"OTEL_{name}")
    assert (len(collector.spans()), collector.metric_names()) == (1, {"a_count"})


def test_the_timeout_is_in_milliseconds(start, collector):
    start(EXPORTER_OTLP_TIMEOUT="30000")[0].flush()
    assert 1 < collector.traces.seconds_left < 31


def test_otlp_by_name_needs_no_endpoint(monkeypatch):
    monkeypatch.setattr(os, "environ", {"OTEL_TRACES_EXPORTER": "otlp"})
    assert (exporters.chosen("TRACES"), exporters.chosen("METRICS")) == (["otlp"], ["none"])


def test_prometheus_is_served_where_its_variables_say(start, collector):
    where = {"METRICS_EXPORTER": "prometheus", "EXPORTER_PROMETHEUS_HOST": "127.0.0.1"}
    providers, [line] = start(**where, EXPORTER_PROMETHEUS_PORT="0")
    connection = HTTPConnection(line["metrics_address"], timeout=60)
    connection.request("GET", "/metrics")
    assert b"a_count_total 1.0" in connection.getresponse().read()
    providers.flush()
    assert not collector.metric_names()

    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        with pytest.raises(StartupError, match=f"{port}: Address already in use"):
            start(**where, EXPORTER_PROMETHEUS_PORT=port)


@pytest.mark.parametrize(
    ("name", "value"),
    [("EXPORTER_OTLP_HEADERS", "authorization:s3cret"), ("EXPORTER_OTLP_CERTIFICATE", "/no/file")],
)
def test_unusable_credentials_stop_the_start(start, name, value):
    with pytest.raises(StartupError, match=f"OTEL_{name}") as raised:
        start(**{name: value})
    assert "s3cret" not in str(raised.value)


def test_a_server_that_exports_nothing_imports_nothing_for_it(tmp_path):
    """An empty folder gets it as far as listening."""
    command = [sys.executable, "-X", "importtime", "-m", "pagewarden", "serve"]
    flags = [f"--model={tmp_path}", "--listen=127.0.0.1:0"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    log = subprocess.run([*command, *flags], env=env, capture_output=True, text=True).stderr
    assert '"listening"' in log
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "grpc" in imported
    assert not imported & {"opentelemetry.sdk", "prometheus_client", "rich.console"}
