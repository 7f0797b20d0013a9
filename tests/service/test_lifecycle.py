"""Starting, refusing to start, and stopping."""

import queue
import shutil

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import pagewarden
from tests.support.server import refusal_to_start, wait_until
from tests.support.streams import finish, ids

WHOLE_POOL = {"prompt_ids": ids(12), "max_tokens": 500, "ignore_eos": True}


@pytest.mark.parametrize(
    "flags",
    [
        "--cache-pages=0",
        "--cache-pages=2000000000",
        "--cache-memory=lots",
        "--cache-memory=1KiB",
        "--cache-memory=1GiB --cache-pages=9",
        "--listen=nowhere",
        "--max-context=513",
        "--max-queue-time=nan",
        "--step-timeout=inf",
        "--attention=magic",
        "--overcommit=0.5",
        "--tls-cert=server.pem",
        "--tls-client-ca=ca.pem",
        "--api-keys-file=/no/such/file",
        "--model=/no/such/folder",
    ],
)
def test_a_bad_flag_is_one_line_that_names_it(tiny_model, flags):
    assert flags.split("=")[0] in refusal_to_start(f"--model={tiny_model}", *flags.split())


def test_flags_are_environment_variables_too(tiny_model):
    env = {"PAGEWARDEN_MODEL": str(tiny_model), "PAGEWARDEN_MAX_CONTEXT": "9999"}
    assert "--max-context must be from 2 to the model's 512" in refusal_to_start(env=env)


def test_a_port_in_use_is_an_error(server, tiny_model):
    line = refusal_to_start(f"--model={tiny_model}", f"--listen={server.address}")
    assert f"--listen {server.address}: the port is in use" in line


def test_readiness_is_off_while_loading(launch, switches):
    with switches.on("hold_start"):
        server = launch(cache_memory="64KiB", **switches.server_options)
        channel = grpc.insecure_channel(server.address)
        request = health_pb2.HealthCheckRequest(service="pagewarden.v1.InferenceService")
        watch = health_pb2_grpc.HealthStub(channel).Watch(request)
        assert next(watch).status == health_pb2.HealthCheckResponse.NOT_SERVING
        assert server.client.health("liveness")
        with pytest.raises(pagewarden.StartingError):
            server.client.complete("Hi")
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    assert server.client.cache_stats().total_pages == 16  # of 4 KiB each
    assert server.wait_for("small_pool")
    channel.close()


def test_sigterm_during_load_exits_cleanly(launch, switches):
    with switches.on("hold_start"):
        server = launch(**switches.server_options)
        [worker] = wait_until(psutil.Process(server.process.pid).children)
        server.terminate()
        assert server.process.wait(60) == 0
        assert not worker.is_running()


def test_calls_that_are_still_open_leave_no_traceback_at_exit(launch):
    server = launch().ready()
    with grpc.insecure_channel(server.address) as channel:
        watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        questions = queue.Queue()
        questions.put(b"")
        reflect = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        reflection = channel.stream_stream(reflect)(iter(questions.get, None))
        assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
        assert next(reflection)
        server.terminate()
        assert server.process.wait(60) == 0
        questions.put(None)
        assert [reply.status for reply in watch] == [health_pb2.HealthCheckResponse.NOT_SERVING]
    assert "Traceback" not in server.log_text


def test_sigterm_refuses_new_and_queued_work_and_finishes_what_runs(launch, switches):
    server = launch(cache_pages=32, **switches.server_options).ready()
    client = server.client
    with switches.on("slow"):
        running = client.generate(**WHOLE_POOL)
        first = next(running)
        queued = client.generate("Hi")
        wait_until(lambda: client.cache_stats().queued_requests)
        server.terminate()
        for stream in (lambda: list(queued), lambda: client.complete("Hi")):
            with pytest.raises(pagewarden.DrainingError):
                stream()
        assert (client.health(), client.health("liveness")) == (False, True)
    assert len(finish(running, first).choices[0].token_ids) == 500
    assert server.process.wait(60) == 0
    assert not psutil.pid_exists(server.worker_pid)


@pytest.mark.parametrize("cut_by", ["the timeout", "a second signal"])
def test_draining_is_cut_short(launch, switches, cut_by):
    timeout = 0.1 if cut_by == "the timeout" else 3600
    server = launch(drain_timeout=timeout, **switches.server_options).ready()
    with switches.on("hold_step"):
        stream = server.client.generate("Hi")
        wait_until(lambda: server.client.cache_stats().running_requests)
        server.terminate()
        server.wait_for("draining")
        if cut_by == "a second signal":
            server.terminate()
        with pytest.raises(pagewarden.DrainingError):
            list(stream)
        assert server.process.wait(60) == 0


def test_the_reference_back_end_serves_a_model_with_no_template(
    launch, server, tiny_model, tmp_path
):
    folder = shutil.copytree(tiny_model, tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    client = launch(folder, attention="reference", max_running=3).ready().client
    info = client.model_info()
    assert (info.attention, info.reproducible) == ("reference", False)
    request = {"prompt": "Hello", "max_tokens": 12, "temperature": 0}
    assert client.complete(**request).text == server.client.complete(**request).text
    with pytest.raises(pagewarden.NoChatTemplateError):
        client.complete(chat=[{"role": "user", "content": "Hi"}])
    with pytest.raises(pagewarden.InvalidRequestError, match="at most 3 at once"):
        client.complete("Hi", n=4)
