"""A Go caller and the server, through the real Collector with the shipped config."""

import gzip
import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.interop.harness import DOCKER, daemon, free_address, read_yaml, run
from tests.support.server import REPOSITORY, wait_until

GENERATE = "pagewarden.v1.InferenceService/Generate"
PHASES = ["tokenize", "queue", "prefill", "decode"]


class Destination(ThreadingHTTPServer):
    """Keeps what the Collector exports."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Export)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.bodies = {"/traces/v1/traces": [], "/metrics/v1/metrics": []}

    def spans(self):
        return [
            span
            for body in self.bodies["/traces/v1/traces"]
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]

    def latest_metrics(self):
        return {
            metric.name: metric
            for body in self.bodies["/metrics/v1/metrics"]
            for resource in ExportMetricsServiceRequest.FromString(body).resource_metrics
            for scope in resource.scope_metrics
            for metric in scope.metrics
        }


class Export(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.bodies[self.path].append(gzip.decompress(body))
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def destination():
    with Destination() as server:
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.fixture
def collector(destination):
    address = free_address()
    endpoints = {
        "TRACES_ENDPOINT": f"{destination.url}/traces",
        "METRICS_ENDPOINT": f"{destination.url}/metrics",
    }
    with daemon(
        "otelcol",
        f"--config={DOCKER}/collector/config.yaml",
        f"--set=receivers.otlp.protocols.grpc.endpoint={address}",
        env=os.environ | endpoints,
        says="Everything is ready",
    ):
        yield f"http://{address}"


@pytest.fixture
def greedy_model(tiny_model, tmp_path):
    """The example sets no seed, and a first token drawn at random could end the answer."""
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"do_sample": True, "top_k": 1}))
    return folder


def attributes(item):
    return {
        pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in item.attributes
    }


def test_one_trace_runs_from_go_through_the_phases_and_the_metrics_follow(
    collector, destination, launch, greedy_model
):
    telemetry = {"OTEL_EXPORTER_OTLP_ENDPOINT": collector}
    server = launch(greedy_model, env=telemetry).ready()
    flags = ["-server", server.address, "-prompt", "a-private-prompt"]
    run("go", "run", "./example", *flags, cwd=REPOSITORY / "clients/go", env=os.environ | telemetry)
    logged = server.wait_for("request")
    # Only the export at shutdown is due, as in a pod that is being replaced.
    server.terminate()
    assert server.process.wait() == 0

    def whole_trace():
        spans = [span for span in destination.spans() if span.trace_id.hex() == logged["trace_id"]]
        by_name = {span.name: span for span in spans}
        return by_name if by_name.keys() >= {"chat", GENERATE, *PHASES} else None

    trace = wait_until(whole_trace)
    caller, rpc, phases = trace["chat"], trace[GENERATE], [trace[name] for name in PHASES]
    assert not caller.parent_span_id
    assert rpc.parent_span_id == caller.span_id
    assert {phase.parent_span_id for phase in phases} == {rpc.span_id}
    assert all(a.end_time_unix_nano <= b.start_time_unix_nano for a, b in pairwise(phases))
    assert attributes(rpc)["pagewarden.request_id"] == logged["request_id"]
    assert attributes(rpc)["pagewarden.admission.decision"] == "admitted"
    assert not any(b"a-private-prompt" in body for body in destination.bodies["/traces/v1/traces"])

    wait_until(lambda: "gen_ai.server.request.duration" in destination.latest_metrics())
    metrics = destination.latest_metrics()
    for name in ("request.duration", "time_to_first_token", "time_per_output_token"):
        assert [p.count for p in metrics[f"gen_ai.server.{name}"].histogram.data_points] == [1]
    tokens = {attributes(p)["type"]: p.as_int for p in metrics["pagewarden.tokens"].sum.data_points}
    assert tokens["output"] == attributes(rpc)["gen_ai.usage.output_tokens"]


def test_the_collector_under_test_is_the_release_that_is_deployed():
    release = run("otelcol", "--version").split()[-1]
    pod = read_yaml("kubernetes/deployment.yaml")["spec"]["template"]["spec"]
    sidecars = [pod["initContainers"][0], read_yaml("compose.yaml")["services"]["collector"]]
    assert {sidecar["image"] for sidecar in sidecars} == {f"otel/opentelemetry-collector:{release}"}
