"""Nothing internal reaches a client, wherever the exception is raised."""

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import pagewarden
from pagewarden.errors import _from_rpc_error
from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support import faults

LONG = {"prompt": "Hi", "max_tokens": 200, "ignore_eos": True}


@pytest.fixture
def channel(faulty):
    with grpc.insecure_channel(faulty.address) as opened:
        yield opened


def assert_incident(server, call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    on_the_wire = repr((raised.value.details(), raised.value.trailing_metadata()))
    for secret in (*faults.MARKER.split(), "PlantedError", "Traceback"):
        assert secret not in on_the_wire
    error = _from_rpc_error(raised.value)
    assert isinstance(error, pagewarden.InternalError)
    assert error.code == grpc.StatusCode.INTERNAL

    [line] = server.logged("incident", incident_id=error.incident_id)
    if "same_as" in line:
        [line] = server.logged("incident", incident_id=line["same_as"])
    assert faults.MARKER in line["exception"]


def generate(channel, **fields):
    return InferenceServiceStub(channel).Generate(pb.GenerateRequest(**LONG, **fields))


def reflect(channel):
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    stub = reflection_pb2_grpc.ServerReflectionStub(channel)
    return list(stub.ServerReflectionInfo(iter([request])))


HEALTH = health_pb2.HealthCheckRequest()
SCORE = pb.ScoreRequest(prompt="x", continuations=[{"text": "y"}])
CALLS = [
    ("validate", lambda channel: list(generate(channel))),
    ("encode_prompt", lambda channel: list(generate(channel))),
    ("request_id", lambda c: InferenceServiceStub(c).Cancel(pb.CancelRequest(request_id="x"))),
    ("cache_stats", lambda c: InferenceServiceStub(c).CacheStats(pb.CacheStatsRequest())),
    ("model_info", lambda c: InferenceServiceStub(c).ModelInfo(pb.ModelInfoRequest())),
    ("validate", lambda c: InferenceServiceStub(c).Quote(pb.QuoteRequest(request=LONG))),
    ("encode_prompt", lambda c: InferenceServiceStub(c).Tokenize(pb.TokenizeRequest(prompt="x"))),
    ("encode_prompt", lambda c: InferenceServiceStub(c).Score(SCORE)),
    ("decode", lambda c: InferenceServiceStub(c).Detokenize(pb.DetokenizeRequest())),
    ("_status", lambda channel: health_pb2_grpc.HealthStub(channel).Check(HEALTH)),
    ("_status", lambda channel: next(health_pb2_grpc.HealthStub(channel).Watch(HEALTH))),
    ("ServerReflectionInfo", reflect),
]


@pytest.mark.parametrize(("site", "call"), CALLS, ids=[site for site, _ in CALLS])
def test_an_exception_in_any_rpc_is_an_incident(faulty, switches, channel, site, call):
    with switches.on(f"raise_{site}"):
        assert_incident(faulty, lambda: call(channel))


def test_an_exception_in_mid_stream_is_an_incident(faulty, switches, channel):
    with switches.on("slow"):
        stream = generate(channel)
        assert next(stream).token_ids
        with switches.on("raise_push"):
            assert_incident(faulty, lambda: list(stream))


def test_an_exception_in_the_worker_is_an_incident(faulty, channel):
    assert_incident(faulty, lambda: list(generate(channel, sampling={"seed": faults.RAISES})))


def test_a_repeated_traceback_is_logged_once(faulty, switches, channel):
    before = faulty.log_text.count(faults.MARKER)
    with switches.on("raise_validate"):
        for _ in range(10):
            assert_incident(faulty, lambda: list(generate(channel)))
    assert faulty.log_text.count(faults.MARKER) - before <= 1


@pytest.mark.parametrize("site", ["apply", "submit"])
def test_a_fault_in_the_scheduler_ends_every_stream_and_the_process(launch, switches, site):
    server = launch(**switches.server_options).ready()
    with switches.on("slow"), grpc.insecure_channel(server.address) as channel:
        streams = [generate(channel)]
        next(streams[0])
        with switches.on(f"raise_{site}"):
            if site == "submit":
                streams.append(generate(channel))
            for stream in streams:
                assert_incident(server, lambda stream=stream: list(stream))
    assert server.process.wait(60) == 1
