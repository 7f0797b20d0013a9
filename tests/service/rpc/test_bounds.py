"""What a request holds or waits for outside the ledger is bounded."""

import asyncio
import json
import os
import queue
import signal
import socket
import time
from collections import Counter
from contextlib import ExitStack

import grpc
import psutil
import pytest
from tokenizers import Tokenizer

import pagewarden
from pagewarden._transport import typed_errors
from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.checkpoints import TOKENIZER_SIZE, write_tiny_checkpoint
from tests.support.server import SMALL_WINDOW, ServerProcess, wait_until
from tests.support.streams import finish, ids

MIB = 2**20
LONG_TOKEN = TOKENIZER_SIZE  # of 128 bytes
SERVICE = "/pagewarden.v1.InferenceService"
WHOLE_POOL = {"prompt_ids": ids(12), "max_tokens": 500, "ignore_eos": True}


@pytest.fixture(scope="module")
def _process(tmp_path_factory, switches):
    folder = write_tiny_checkpoint(tmp_path_factory.mktemp("long"), vocab_size=LONG_TOKEN + 1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(["=" * 128])
    tokenizer.save(str(folder / "tokenizer.json"))
    flags = {"cache_pages": 64, "stall_timeout": 3, "log_level": "debug"}
    with ExitStack() as stack:
        with switches.on("little_room_for_the_unread"):
            process = stack.enter_context(ServerProcess(folder, **flags, **switches.server_options))
            process.ready()
        yield process


@pytest.fixture
def server(_process):
    yield _process
    assert not _process.logged("incident")


def resident(server):
    return psutil.Process(server.process.pid).memory_info().rss


def ending(call):
    try:
        with typed_errors():
            call()
    except pagewarden.PagewardenError as error:
        return error.reason or error.code.name
    return "OK"


def test_each_of_thousands_of_calls_at_once_is_answered_or_gets_a_typed_refusal(server):
    async def flood():
        async with grpc.aio.insecure_channel(server.address) as channel:
            stub, request = InferenceServiceStub(channel), pb.GenerateRequest(prompt="Hi", n=0)
            await stub.ModelInfo(pb.ModelInfoRequest())
            server.process.send_signal(signal.SIGSTOP)  # so that they do come at once
            try:
                calls = [stub.Generate(request) for _ in range(3000)]
                await asyncio.sleep(0.5)
            finally:
                server.process.send_signal(signal.SIGCONT)
            return Counter([(await call.code()).name for call in calls])

    assert asyncio.run(flood()) == {"INVALID_ARGUMENT": 3000}


def test_a_reply_is_receivable_or_refused(client):
    assert len(client.detokenize([LONG_TOKEN] * (2**17 - 1))) == 16 * MIB - 128
    with pytest.raises(pagewarden.InvalidRequestError, match="Send it in parts"):
        client.detokenize([LONG_TOKEN] * 2**17)
    assert client.model_info().limits.max_reply_bytes == 16 * MIB


def test_unread_replies_are_bounded_in_bytes_and_time(server, client):
    request = pb.DetokenizeRequest(token_ids=[LONG_TOKEN] * 10**5).SerializeToString()  # 12 MiB
    options = [*SMALL_WINDOW, ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.address, options) as channel:
        calls = [channel.unary_stream(f"{SERVICE}/Detokenize")(request) for _ in range(6)]
        server.wait_for("rpc", method=f"{SERVICE[1:]}/Detokenize", outcome="CACHE_BUSY")
        assert client.detokenize([LONG_TOKEN]) == "=" * 128
        held = resident(server)
        wait_until(lambda: resident(server) < held - 20 * MIB)  # though the client is connected
        wait_until(lambda: ending(lambda: client.detokenize([LONG_TOKEN] * 10**5)) == "OK")
        endings = {ending(lambda call=call: list(call)) for call in calls}
    assert {"CACHE_BUSY", "CANCELLED"} <= endings


def empty_messages(count):
    return pb.GenerateRequest(chat=pb.Chat.FromString(b"\x0a\x00" * count))


@pytest.mark.parametrize(
    ("request_", "times"),
    [
        (pb.GenerateRequest(prompt="x" * 7_000_000), 20),
        (empty_messages(2_000_000), 4),
        (pb.GenerateRequest(prompt_ids={"ids": [5] * 2**20}), 20),
    ],
    ids=["too large", "too many messages", "too long"],
)
def test_refused_requests_leave_no_memory_behind(server, channel, request_, times):
    generate, data = channel.unary_stream(f"{SERVICE}/Generate"), request_.SerializeToString()

    def resident_after(calls):
        for _ in range(calls):
            assert ending(lambda: list(generate(data))) in ("INVALID_REQUEST", "PROMPT_TOO_LONG")
        return resident(server)

    warm = resident_after(3)
    assert resident_after(times) - warm < 40 * MIB


def test_a_queued_request_keeps_only_what_will_be_used(server, client, stub, switches):
    many = {"ids": [5] * 2**19}
    request = pb.GenerateRequest(
        prompt_ids=many,
        guidance={"scale": 2, "negative_ids": many},
        truncation="TRUNCATION_KEEP_END",
        max_tokens=1,
    )
    calls = []

    def resident_after(requests):
        for _ in range(requests):
            calls.append(stub.Generate(request))
            wait_until(lambda: client.cache_stats().queued_requests == len(calls))
        return resident(server)

    with switches.on("hold_step"), client.generate(**WHOLE_POOL):  # the rest is too little
        wait_until(lambda: client.cache_stats().running_requests)
        warm = resident_after(3)
        grown = resident_after(10) - warm
        for call in calls:
            call.cancel()
    assert grown < 24 * MIB  # each came to 9 MiB


def ended(server, prefix):
    """The requests whose work was done, in order."""
    lines = [line for line in server.logged("request") if line["outcome"] != "CACHE_BUSY"]
    return [line for line in lines if line["request_id"].startswith(prefix)]


def test_chats_of_many_empty_messages_do_not_delay_a_short_request(server, stub):
    chat = pb.Chat(messages=[{"role": "r" * 64}] * 4096)
    requests = [pb.GenerateRequest(chat=chat, request_id=f"chat-{index}") for index in range(16)]
    calls = [stub.Generate(request) for request in requests]
    wait_until(lambda: ended(server, "chat-"))
    assert list(stub.Generate(pb.GenerateRequest(prompt="Hi", max_tokens=1)))[-1].finish_reason
    assert len(ended(server, "chat-")) < 10
    for call in calls:
        call.cancel()


def test_a_cheap_constraint_passes_costly_ones(server, client, switches):
    options = {f"costly-{index}": [f"{each:03}" for each in range(999)] for index in range(8)}
    with switches.on("hold_compile"):
        streams = [
            client.generate("Hi", choice=choice, max_tokens=9, request_id=name)
            for name, choice in (options | {"cheap": ["yes", "no"]}).items()
        ]
        client.complete("Hi", max_tokens=1)  # so all before it are tokenized
    assert [finish(stream).text for stream in streams][-1] in ("yes", "no")
    order = [line["request_id"] for line in server.logged("admitted", constrained=True)]
    assert order[-9:].index("cheap") <= 1


@pytest.mark.parametrize(
    ("site", "purpose"), [("compile", "compiled"), ("encode_prompt", "tokenized")]
)
def test_the_wait_to_be_compiled_or_tokenized_ends_in_cache_busy(client, switches, site, purpose):
    request = {"prompt": "Hi", "choice": ["yes", "no"], "max_tokens": 9}
    with switches.on(f"hold_{site}"):
        ahead = [client.generate(**request) for _ in range(2)]
        client.cache_stats()
        with pytest.raises(pagewarden.CacheBusyError, match=purpose) as raised:
            client.complete(**request, max_queue_time=0)
    assert raised.value.cause == "queue_timeout"
    assert all(finish(stream).text in ("yes", "no") for stream in ahead)


def test_senders_that_stall_make_way_for_others(server, client, channel):
    never = queue.Queue()
    generate = channel.stream_stream(f"{SERVICE}/Generate")
    stalled = [generate(iter(never.get, None)) for _ in range(100)]
    try:
        assert client.health()
        wait_until(lambda: any(call.done() for call in stalled))
        assert client.complete("Hi", max_tokens=1).choices
        refused = next(call for call in stalled if call.done())
        assert ending(lambda: list(refused)) == "CACHE_BUSY"
    finally:
        for call in stalled:
            call.cancel()
            never.put(None)


def test_a_large_request_for_health_is_not_kept(channel):
    watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
    name = pb.CancelRequest(request_id="x" * MIB).SerializeToString()  # also a field 1 of text
    assert ending(lambda: next(watch(name))) == "INVALID_REQUEST"


def test_a_client_that_reads_just_enough_cannot_keep_answers_for_ever(server):
    request = pb.GenerateRequest(prompt="Hi", n=16, logprobs=20, ignore_eos=True, max_tokens=60)

    def trickle(stream):
        for _ in stream:
            time.sleep(0.4)
            server.client.complete("Hi", max_tokens=1)

    with grpc.insecure_channel(server.address, SMALL_WINDOW) as channel:
        stream = InferenceServiceStub(channel).Generate(request)
        with pytest.raises(pagewarden.SlowConsumerError, match="too far behind"), typed_errors():
            trickle(stream)


def test_idle_connections_leave_descriptors_to_replace_the_worker_and_the_checker(launch, switches):
    limited = (
        "import resource, runpy; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)); "
        "runpy.run_module('tests.support.faulty_server')"
    )
    server = launch(**switches.server_options | {"program": ("-c", limited)}).ready()
    client, (host, port) = server.client, server.address.split(":")
    with ExitStack() as stack:
        with switches.on("slow"):
            stream = client.generate(**WHOLE_POOL)
            first = next(stream)
            for _ in range(300):
                stack.enter_context(socket.create_connection((host, port)))
            wait_until(lambda: psutil.Process(server.process.pid).num_fds() > 128)
            os.kill(server.worker_pid, signal.SIGKILL)
        assert len(finish(stream, first).choices[0].token_ids) == 500
        assert client.complete("Hi", choice=["yes", "no"], max_tokens=9).text in ("yes", "no")


def test_debug_lines_follow_a_request_and_hold_none_of_its_text(server, client):
    secret = {"prompt": "Zanzibar", "stop": "Timbuktu", "cache_salt": "Samarkand"}
    answer = client.complete(**secret, max_tokens=20, ignore_eos=True, request_id="followed")
    assert server.wait_for("admitted", request_id="followed")["required_pages"] == 2
    assert server.wait_for("rpc", request_id="followed")["outcome"] == "finished"
    assert server.logged("settings", stall_timeout="3.0")
    for text in (*secret.values(), json.dumps(answer.text)[1:-1]):
        assert text not in server.log_text
