"""Traces, metrics and the HTTP probes."""

import re
import secrets
import signal
import socket
from contextlib import ExitStack
from http.client import HTTPConnection
from itertools import pairwise

import grpc
import psutil
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Status
from prometheus_client.parser import text_string_to_metric_families

import pagewarden
from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceStub
from pagewarden_service.limits import MAX_QUEUE_SECONDS
from pagewarden_service.telemetry.endpoints import MAX_SILENT_CONNECTIONS
from tests.support import faults
from tests.support.collector import Collector, attributes
from tests.support.server import ServerProcess, wait_until
from tests.support.streams import ids

SERVICE = "pagewarden.v1.InferenceService"
CALLER_SPAN = "00f067aa0ba902b7"
WHOLE_POOL = {"prompt_ids": ids(12), "max_tokens": 500, "ignore_eos": True}


@pytest.fixture(scope="module")
def collector():
    with Collector() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def traced(tiny_model, collector, switches):
    options = switches.server_options
    env = options["env"] | {
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint,
        "OTEL_BSP_SCHEDULE_DELAY": "20",
        "OTEL_METRIC_EXPORT_INTERVAL": "500",
        "OTEL_SERVICE_NAME": "renamed",
        "OTEL_METRICS_EXPORTER": "OTLP, console",
        "OTEL_TRACES_EXPORTER": "zipkin,otlp",
        "OTEL_PROPAGATORS": "absent,TraceContext",
        "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT": "many",
    }
    flags = {"cache_pages": 32, "metrics_listen": "127.0.0.1:0"}
    with ServerProcess(tiny_model, **flags, **options | {"env": env}) as process:
        yield process.ready()


def trace_of(server, collector, method, request):
    """Makes one call under a caller's trace. Returns its spans by name, and the trace's id."""
    trace_id = secrets.token_hex(16)
    metadata = [("traceparent", f"00-{trace_id}-{CALLER_SPAN}-01")]
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_stream(f"/{SERVICE}/{method}")
        try:
            list(call(request.SerializeToString(), metadata=metadata))
        except grpc.RpcError as error:
            print(error)

    def arrived():
        spans = {
            s.name.split("/")[-1]: s for s in collector.spans() if s.trace_id.hex() == trace_id
        }
        return method in spans and spans

    return wait_until(arrived), trace_id


def get(server, path):
    connection = HTTPConnection(server.wait_for("listening")["metrics_address"], timeout=60)
    connection.request("GET", path)
    response = connection.getresponse()
    return response.status, response.read().decode()


def connect_to_probes(server):
    host, port = server.wait_for("listening")["metrics_address"].split(":")
    return socket.create_connection((host, port), timeout=5)


def scrape(server):
    families = text_string_to_metric_families(get(server, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]

    def total(name, **labels):
        found = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
        assert found, name
        return sum(found)

    return total


def test_generate_joins_the_callers_trace_with_a_span_for_each_phase(traced, collector):
    chat = {"messages": [{"role": "user", "content": "my secret question"}]}
    request = pb.GenerateRequest(
        chat=chat, max_tokens=5, ignore_eos=True, stop=["secret stop"], request_id="phases"
    )
    spans, trace_id = trace_of(traced, collector, "Generate", request)
    root = spans.pop("Generate")
    assert (root.name, root.parent_span_id.hex()) == (f"{SERVICE}/Generate", CALLER_SPAN)
    assert list(spans) == ["tokenize", "queue", "prefill", "decode"]
    assert {span.parent_span_id for span in spans.values()} == {root.span_id}
    for earlier, later in pairwise(spans.values()):
        assert earlier.start_time_unix_nano <= earlier.end_time_unix_nano
        assert earlier.end_time_unix_nano == later.start_time_unix_nano

    expected = {
        "rpc.system.name": "grpc",
        "rpc.status_code": "OK",
        "gen_ai.operation.name": "chat",
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.response.finish_reasons": ["length"],
        "pagewarden.request_id": "phases",
        "pagewarden.admission.decision": "admitted",
        "pagewarden.admission.available_pages": 32,
    }
    assert expected.items() <= attributes(root).items()
    assert attributes(spans["queue"])["pagewarden.admission.required_pages"] >= 1
    assert traced.logged("request", trace_id=trace_id, span_id=root.span_id.hex())
    assert not any(b"secret " in each.SerializeToString() for each in collector.traces.requests)
    resource = attributes(collector.traces.requests[0].resource_spans[0].resource)
    assert resource["service.name"] == "renamed"
    assert resource["service.instance.id"] == traced.client.cache_stats().replica_id


@pytest.mark.parametrize("method", ["Cancel", "CacheStats", "ModelInfo", "Quote", "Tokenize"])
def test_every_rpc_joins_the_callers_trace(traced, collector, method):
    spans, _ = trace_of(traced, collector, method, pb.CacheStatsRequest())
    assert spans[method].parent_span_id.hex() == CALLER_SPAN


def test_rolls_and_scored_tokens_are_traced_and_counted(traced, collector):
    before = scrape(traced)
    rolling = pb.GenerateRequest(
        prompt_ids={"ids": [5]}, max_tokens=12, ignore_eos=True, rolling={"window": 8}
    )
    spans, _ = trace_of(traced, collector, "Generate", rolling)
    assert attributes(spans["Generate"])["pagewarden.rolls"] == 2

    scoring = pb.ScoreRequest(prompt="Hi", continuations=[{"ids": {"ids": [5, 6, 7]}}])
    spans, _ = trace_of(traced, collector, "Score", scoring)
    assert list(spans) == ["tokenize", "queue", "prefill", "Score"]
    expected = {"gen_ai.operation.name": "score", "pagewarden.scored_tokens": 3}
    assert expected.items() <= attributes(spans["Score"]).items()
    after = scrape(traced)
    for name, count in (("pagewarden_rolls_total", 2), ("pagewarden_scored_tokens_total", 3)):
        assert after(name) - before(name) == count


def test_a_trace_explains_a_refusal(traced, collector, switches):
    request = pb.GenerateRequest(prompt="Hi", max_tokens=40, max_queue_time={"nanos": 10**8})
    with switches.on("slow"), traced.client.generate(**WHOLE_POOL) as hog:
        next(hog)
        spans, _ = trace_of(traced, collector, "Generate", request)
    assert list(spans) == ["tokenize", "queue", "Generate"]
    expected = {
        "error.type": "CACHE_BUSY",
        "rpc.status_code": "RESOURCE_EXHAUSTED",
        "pagewarden.admission.cause": "queue_timeout",
        "pagewarden.admission.required_pages": 3,
        "pagewarden.admission.available_pages": 0,
    }
    assert expected.items() <= attributes(spans["Generate"]).items()
    assert spans["Generate"].status.code == Status.STATUS_CODE_UNSET  # no fault of the server's
    traced.assert_idle()


@pytest.mark.parametrize(
    ("timeout", "code", "status"),
    [
        (1, "DEADLINE_EXCEEDED", Status.STATUS_CODE_ERROR),
        (600, "CANCELLED", Status.STATUS_CODE_UNSET),
    ],
)
def test_a_deadline_is_an_error_and_a_cancellation_is_not(
    traced, collector, switches, timeout, code, status
):
    def ended():
        return [s for s in collector.spans() if attributes(s).get("pagewarden.request_id") == code]

    with switches.on("hold_step"):
        stream = traced.client.generate("Hi", request_id=code, timeout=timeout)
        wait_until(lambda: traced.client.cache_stats().running_requests)
        if code == "CANCELLED":
            stream.close()
        [span] = wait_until(ended)
    assert (attributes(span)["rpc.status_code"], span.status.code) == (code, status)
    traced.assert_idle()


def test_an_incident_id_leads_to_the_log_and_the_trace(traced, collector, switches):
    with switches.on("raise_validate"), pytest.raises(pagewarden.InternalError) as raised:
        traced.client.complete("Hi")
    [line] = traced.logged("incident", incident_id=raised.value.incident_id)
    [span] = wait_until(
        lambda: [s for s in collector.spans() if s.span_id.hex() == line["span_id"]]
    )
    assert span.status.code == Status.STATUS_CODE_ERROR
    assert attributes(span)["pagewarden.incident_id"] == raised.value.incident_id
    assert faults.MARKER in attributes(span.events[0])["exception.stacktrace"]
    assert scrape(traced)("pagewarden_incidents_total") == 1


def test_metrics_follow_the_ledger(traced, collector, switches):
    client = traced.client
    for _ in range(2):
        client.complete(prompt_ids=ids(40, 9), max_tokens=3, ignore_eos=True)
    before = scrape(traced)
    with switches.on("hold_step"), client.generate(**WHOLE_POOL):
        ledger = wait_until(lambda: (now := client.cache_stats()).used_pages and now)
        with pytest.raises(pagewarden.CacheBusyError):
            client.complete("Hi", max_queue_time=0)
        full = scrape(traced)
    assert full("pagewarden_cache_utilization_ratio") == full("pagewarden_requests_running") == 1
    # Its first step has drawn the one page of its prompt.
    pages = [full("pagewarden_cache_pages", state=state) for state in ("used", "cached", "free")]
    assert pages == [1, ledger.cached_pages, ledger.free_pages]
    assert len(set(pages)) == 3
    assert full("pagewarden_cache_reserved_pages") == 31
    refusals = {"name": "pagewarden_refusals_total", "reason": "CACHE_BUSY", "cause": "no_wait"}
    assert full(**refusals) == before(**refusals) + 1

    stats, idle = traced.assert_idle(), scrape(traced)
    assert idle("pagewarden_cache_utilization_ratio") == idle("pagewarden_requests_queued") == 0
    assert idle("pagewarden_tokens_total", type="output") == stats.completion_tokens
    hit_rate = idle("pagewarden_cache_hit_rate_ratio")
    assert hit_rate == pytest.approx(stats.cached_tokens / stats.prompt_tokens) != 0
    for name in ("request_duration", "time_to_first_token", "time_per_output_token"):
        assert idle(f"gen_ai_server_{name}_seconds_count") >= 2
    wanted = {"gen_ai.server.time_per_output_token", "pagewarden.cache.pages"}
    wait_until(lambda: wanted <= collector.metric_names())


def test_drafts_are_counted_as_accepted_or_rejected(launch):
    server = launch(speculate=4, metrics_listen="127.0.0.1:0").ready()
    # The prompt suggests that 8 follows a run of sevens, but the bias allows only sevens.
    server.client.complete(prompt_ids=[7, 7, 7, 8] * 3, logit_bias={7: 100}, max_tokens=40)
    stats, total = server.assert_idle(), scrape(server)
    counts = [total("pagewarden_drafts_total", type=kind) for kind in ("accepted", "rejected")]
    assert counts == [stats.accepted_drafts, stats.drafted_tokens - stats.accepted_drafts]
    assert len({0, *counts}) == 3


def test_no_caller_can_add_a_series(traced):
    def series_after(index):
        traced.client.complete("Hi", request_id=f"r{index}", cache_salt=f"s{index}", max_tokens=2)
        with pytest.raises(pagewarden.InvalidRequestError):
            traced.client.complete("Hi", stop=["x"] * index + [""])
        return len(get(traced, "/metrics")[1].splitlines())

    assert len({series_after(index) for index in range(4)}) == 1


@pytest.mark.parametrize(
    ("name", "lowest", "highest", "released"),
    [
        ("gen_ai_server_time_to_first_token", 0.001, MAX_QUEUE_SECONDS, 7.5),
        ("gen_ai_server_request_duration", 0.01, 2 * MAX_QUEUE_SECONDS, 81.92),
        ("pagewarden_queue_time", 0.01, MAX_QUEUE_SECONDS, 81.92),
        ("gen_ai_server_time_per_output_token", 0.001, 120, 2.5),  # the default --step-timeout
    ],
)
def test_a_histogram_reaches_as_far_as_the_limits(traced, name, lowest, highest, released):
    traced.client.complete("Hi", max_tokens=2, ignore_eos=True)
    bucket = name + r'_seconds_bucket\{.*le="([\d.]+)"'
    found = wait_until(lambda: re.findall(bucket, get(traced, "/metrics")[1]))
    bounds = [float(bound) for bound in found]
    assert min(bounds) <= lowest < highest <= max(bounds)
    assert released in bounds


def test_a_burst_of_probes_waits_for_no_second_try(traced):
    """Stopped, the server accepts nothing: whatever overflows its backlog cannot connect."""
    with ExitStack() as stack:
        traced.process.send_signal(signal.SIGSTOP)
        try:
            probes = [stack.enter_context(connect_to_probes(traced)) for _ in range(100)]
        finally:
            traced.process.send_signal(signal.SIGCONT)
        for probe in probes:
            probe.settimeout(60)
            probe.sendall(b"GET /livez HTTP/1.0\r\n\r\n")
        assert {probe.recv(12) for probe in probes} == {b"HTTP/1.0 200"}


def test_idle_connections_are_bounded_and_keep_no_probe_out(traced):
    process = psutil.Process(traced.process.pid)
    allowed = process.num_fds() + MAX_SILENT_CONNECTIONS + 20
    with ExitStack() as stack:
        for _ in range(2 * MAX_SILENT_CONNECTIONS):
            stack.enter_context(connect_to_probes(traced)).sendall(b"GET")
        assert get(traced, "/livez")[0] == 200
        assert process.num_fds() < allowed


def test_the_probes_follow_loading_and_draining_whatever_the_variables_say(
    launch, switches, collector
):
    options = switches.server_options
    env = options["env"] | {
        "OTEL_SDK_DISABLED": "TRUE",
        "OTEL_METRICS_EXPORTER": "NONE",
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector.endpoint,
    }

    def probes():
        return [get(server, path)[0] for path in ("/livez", "/readyz", "/metrics", "/other")]

    with switches.on("hold_start"):
        server = launch(metrics_listen="127.0.0.1:0", **options | {"env": env})
        assert probes() == [200, 503, 200, 404]
    server.ready()
    assert probes() == [200, 200, 200, 404]
    assert scrape(server)("pagewarden_ready") == 1
    with switches.on("hold_step"), server.client.generate("Hi"):
        wait_until(lambda: server.client.cache_stats().running_requests)
        server.terminate()
        server.wait_for("draining")
        assert probes() == [200, 503, 200, 404]


def test_a_collector_that_never_answers_stalls_neither_requests_nor_shutdown(launch):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        env = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{deaf.getsockname()[1]}",
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL": "grpc",
            "OTEL_EXPORTER_OTLP_METRICS_PROTOCOL": "http/protobuf",
            "OTEL_EXPORTER_OTLP_TIMEOUT": "3600000",  # so only our own deadline can end the wait
            "OTEL_BSP_SCHEDULE_DELAY": "20",
            "OTEL_METRIC_EXPORT_INTERVAL": "20",
        }
        server = launch(env=env).ready()
        for _ in range(50):
            assert server.client.complete("Hi", max_tokens=2).choices[0].finish_reason
        deaf.settimeout(60)
        with deaf.accept()[0], deaf.accept()[0]:
            server.terminate()
            assert server.process.wait(5) == 0


def test_a_malformed_trace_context_is_ignored(traced):
    with grpc.insecure_channel(traced.address) as channel:
        metadata = [("traceparent", "00-nonsense"), ("tracestate", "=,=" * 100), ("baggage", "%")]
        assert (
            InferenceServiceStub(channel).ModelInfo(pb.ModelInfoRequest(), metadata=metadata).model
        )
