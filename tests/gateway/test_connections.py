"""Clients that leave, stall or send too much, and the headers that pass through."""

import http.client as bare
import random
import select
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from pagewarden_gateway import limits
from tests.client.scripted import PATIENCE, piece
from tests.gateway.conftest import ORIGIN
from tests.gateway.harness import (
    BODIES,
    CHAT,
    COMPLETIONS,
    RESPONSES,
    TRIALS,
    read_to_end,
    request_bytes,
)
from tests.support.server import wait_until


def reply_on(connection):
    response = bare.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("has_begun", [False, True])
def test_a_closed_connection_cancels(front, script, is_streamed, has_begun):
    script.hold, script.messages, calls = True, [piece("a")] * has_begun, len(script.requests)
    with front.connect(request_bytes(CHAT, stream=is_streamed)):
        wait_until(lambda: len(script.requests) > calls)
    assert script.hung_up.wait(PATIENCE)


def test_connections_dropped_at_random_moments_leave_no_page_held(http, switches):
    def drop(seed):
        rng = random.Random(seed)
        path = rng.choice(list(BODIES))
        fields = {"max_output_tokens" if path == RESPONSES else "max_tokens": 400}
        if path == COMPLETIONS and rng.random() < 0.5:
            fields["prompt"] = ["a", "b"]
        header = f"x-request-id: drop-{seed}"
        data = request_bytes(path, header, **fields, ignore_eos=True, stream=rng.random() < 0.6)
        with http.connect(
            data[: rng.randrange(len(data))] if seed % 5 == 0 else data
        ) as connection:
            time.sleep(rng.choice([0, 0.002, 0.05, 0.3]) * rng.random())
            if rng.random() < 0.5:  # a reset
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    gateway = psutil.Process(http.pid)
    assert http.raw.get("/health").status_code == 200
    descriptors, tokens = gateway.num_fds(), http.process.assert_idle().completion_tokens
    # At this pace an answer takes 20 seconds, so none ends of itself.
    with switches.on("slow"), ThreadPoolExecutor(8) as pool:
        list(pool.map(drop, range(50 * TRIALS)))
        wait_until(lambda: gateway.num_fds() <= descriptors)
        assert http.process.assert_idle().completion_tokens > tokens
    lines = [line for line in http.process.logged("request") if "drop-" in line["request_id"]]
    assert {line["outcome"] for line in lines} == {"closed"}


def test_a_reader_that_stalls_holds_little_memory_and_is_dropped(front, script):
    script.hold, script.messages = True, [piece("a" * 2**15)] * 2**15  # a GiB
    gateway = psutil.Process(front.pid)
    sizes = [gateway.memory_info().rss]
    with front.connect(request_bytes(CHAT, stream=True), small_window=True):
        wait_until(lambda: sizes.append(gateway.memory_info().rss) or script.hung_up.is_set())
    assert max(sizes) - sizes[0] < 64 * 2**20


def test_a_list_s_answers_are_read_while_its_other_prompts_wait(front, script):
    has_room, first = threading.Event(), threading.Lock()

    class OneAtATime:
        def __iter__(self):
            if first.acquire(blocking=False):
                yield from [piece("", request_id="a" * 2**19)] * 64  # more than gRPC buffers
                has_room.set()
            yield piece("in time" if has_room.wait(PATIENCE) else "late", last=True)

    script.messages = OneAtATime()
    choices = front.post(COMPLETIONS, prompt=["a", "b"]).json()["choices"]
    assert [choice["text"] for choice in choices] == ["in time"] * 2


def test_headers_that_never_end_are_given_up_on(front, script):
    script.messages = [piece("a", last=True)]
    silent, trickling, second = (
        front.connect(),
        front.connect(b"GET / HT"),
        front.connect(request_bytes(CHAT)),
    )
    assert reply_on(second)[0] == 200
    second.sendall(b"GET / HT")
    assert [read_to_end(each) for each in (silent, trickling, second)] == [b""] * 3


@pytest.mark.parametrize(
    "data",
    [b"\x16\x03\x01 hello\r\n\r\n", b"GET / HTTP/1.1\r\na: " + b"a" * limits.MAX_HEADER_BYTES],
)
def test_what_is_not_http_gets_an_error_of_the_same_form(front, data):
    with front.connect(data) as connection:
        status, body = reply_on(connection)
    assert (status, b'"code":"invalid_request"' in body) == (400, True)


def test_an_offer_of_http_2_is_passed_over(front, script):
    script.messages = [piece("a", last=True)]
    offer = ["connection: Upgrade, HTTP2-Settings", "upgrade: h2c", "http2-settings: AA"]
    with front.connect(request_bytes(CHAT, *offer)) as connection:
        for _ in range(2):
            assert reply_on(connection)[0] == 200
            connection.sendall(request_bytes(CHAT, *offer))


def test_a_large_body_is_refused_whether_its_length_is_given_or_not(front):
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 99999999999\r\n\r\n"
    with front.connect(head) as connection:
        assert reply_on(connection)[0] == 413
    for chunks in ([b" " * 2**20] * 9, [b"[]," * 2**20]):
        assert front.raw.post(COMPLETIONS, content=iter(chunks)).status_code == 413


def test_large_bodies_are_bounded_together_and_small_ones_still_pass(front, script):
    script.messages = [piece("a", last=True)]
    head = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 2000000\r\n\r\n"
    large = {"prompt": "[" * 900_000}  # each weighs over a fifth of the whole allowance
    with ExitStack() as stack:
        sent = head + large["prompt"].encode()
        unfinished = [stack.enter_context(front.connect(sent)) for _ in range(5)]
        [refused], _, _ = select.select(unfinished, [], [], PATIENCE)
        assert reply_on(refused)[0] == 429
        assert front.post(COMPLETIONS).status_code == 200
    wait_until(lambda: front.post(COMPLETIONS, **large).status_code == 200)


def test_the_key_the_trace_and_the_id_pass_through_for_that_request_only(front, script):
    script.messages = [piece("a", last=True)]
    passed = {
        "authorization": "Bearer sk-1",
        "traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
        "tracestate": "a=b",
    }
    response = front.post(CHAT, passed | {"x-request-id": "mine", "cookie": "c"})
    assert script.headers[-1].items() >= passed.items()
    assert "cookie" not in script.headers[-1]
    assert script.requests[-1].request_id == response.headers["x-request-id"] == "mine"

    response = front.post(
        CHAT, {"traceparent": "nonsense", "authorization": "Bearer a b"}, stream=True
    )
    assert not script.headers[-1].keys() & passed.keys()
    assert script.requests[-1].request_id == response.headers["x-request-id"] != "mine"
    assert front.refusal(CHAT, headers={"x-request-id": "a" * 129})["param"] == "X-Request-Id"


def test_web_pages_get_in_only_from_an_origin_that_was_named(front, script, http):
    def allowed(gateway, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        return gateway.raw.options(CHAT, headers=headers).headers.get("access-control-allow-origin")

    assert allowed(front, ORIGIN) == ORIGIN
    assert allowed(front, "https://other.example.com") is allowed(http, ORIGIN) is None
    form = {"origin": ORIGIN, "content-type": "text/plain"}
    assert http.refusal(CHAT, 415, headers=form)["code"] == "unsupported_media_type"
