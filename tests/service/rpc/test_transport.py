"""Slow readers, dead peers, pings and floods."""

import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import grpc
import psutil
import pytest

import pagewarden
from pagewarden._transport import typed_errors
from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.server import SMALL_WINDOW, ServerProcess, wait_until
from tests.support.streams import bits, finish, ids


@pytest.fixture(scope="module")
def impatient(tiny_model, switches):
    with ExitStack() as stack:
        with switches.on("quick_pings"):
            flags = {"stall_timeout": 1, "max_queue": 8} | switches.server_options
            process = stack.enter_context(ServerProcess(tiny_model, **flags)).ready()
        yield process


def test_a_client_that_stops_reading_gets_slow_consumer_and_delays_nobody(impatient, switches):
    request = pb.GenerateRequest(prompt="Hi", n=16, logprobs=20, ignore_eos=True, request_id="idle")
    with switches.on("slow"), grpc.insecure_channel(impatient.address, SMALL_WINDOW) as channel:
        stalled = InferenceServiceStub(channel).Generate(request)
        next(stalled)
        # It outlasts the stall timeout too, but it reads.
        steady = impatient.client.complete("Hi", max_tokens=40, ignore_eos=True)
        assert len(steady.choices[0].token_ids) == 40
        impatient.wait_for("request", request_id="idle", outcome="SLOW_CONSUMER")
        assert impatient.assert_idle().completion_tokens < 16 * 500
        with pytest.raises(pagewarden.SlowConsumerError), typed_errors():
            list(stalled)


def test_a_long_wait_is_not_a_stall_and_a_pinging_client_survives_it(launch, switches):
    server = launch(stall_timeout=1, **switches.server_options).ready()
    options = [("grpc.keepalive_time_ms", 1000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(server.address, options) as channel:
        with switches.on("hold_step"):
            call = InferenceServiceStub(channel).Generate(pb.GenerateRequest(prompt="Hi"))
            time.sleep(6)  # by default, gRPC hangs up at the third ping
        assert list(call)[-1].finish_reason


def test_a_dead_peer_is_found_and_its_pages_return(impatient, switches):
    program = (
        "import sys, pagewarden; pagewarden.Client(sys.argv[1]).complete('Hi', request_id='x')"
    )
    with switches.on("hold_step"):
        peer = subprocess.Popen([sys.executable, "-c", program, impatient.address])
        try:
            wait_until(lambda: impatient.client.cache_stats().running_requests)
            peer.send_signal(signal.SIGSTOP)  # its socket stays open, and answers nothing
            impatient.wait_for("request", request_id="x", outcome="closed")
        finally:
            peer.kill()
            peer.wait()
    impatient.assert_idle()


def test_a_stream_outlives_the_age_at_which_its_connection_is_replaced(launch, switches):
    with switches.on("short_lived_connections"), switches.on("slow"):
        client = launch(**switches.server_options).ready().client
        [choice] = client.complete("Hi", max_tokens=60, ignore_eos=True).choices
    assert len(choice.token_ids) == 60
    assert client.health()


def test_a_flood_leaves_other_rpcs_and_streams_working_and_the_log_short(impatient, switches):
    client = impatient.client
    request = {"prompt_ids": ids(9), "max_tokens": 30, "seed": 1, "logprobs": 1, "ignore_eos": True}
    alone = bits(client.complete(**request))
    with switches.on("hold_step"), pagewarden.Client(impatient.address) as flooder:
        bystander = client.generate(**request)
        wait_until(lambda: client.cache_stats().running_requests)
        flood = [flooder.generate("Hi", max_tokens=3) for _ in range(600)]
        impatient.wait_for("request", cause="queue_full")
        assert client.health()
        assert client.cache_stats().queued_requests <= 8
        assert not client.cancel("nobody").found
        with pytest.raises(pagewarden.CacheBusyError):
            list(flood[-1])
        for stream in flood:
            stream.close()
    assert bits(finish(bystander)) == alone
    impatient.assert_idle()
    assert len(impatient.logged("request", outcome="CACHE_BUSY")) < 200


def test_prompts_cancelled_while_they_wait_to_be_tokenized_are_not_kept(impatient, switches):
    def resident_after(prompts):
        for _ in range(prompts):
            with impatient.client.generate("x" * 2**21) as stream:
                wait_until(lambda stream=stream: impatient.client.cancel(stream.request_id).found)
        return psutil.Process(impatient.process.pid).memory_info().rss

    with switches.on("hold_encode_prompt"):
        warm = resident_after(20)
        assert resident_after(60) - warm < 60 * 2**20  # keeping them would take 120 MiB


def test_memory_does_not_grow_with_cancelled_streams(server):
    def resident_after(streams):
        for _ in range(streams):
            with server.client.generate(prompt_ids=ids(400), n=4, ignore_eos=True) as stream:
                next(stream)
        server.assert_idle()
        return psutil.Process(server.process.pid).memory_info().rss

    warm = resident_after(200)
    assert resident_after(600) - warm < 4 * 2**20  # keeping each request would take 10 MiB
