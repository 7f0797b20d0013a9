"""Which replica gets which call, and how often, counted on scripted servers."""

import asyncio
import gc
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

import pagewarden
from pagewarden.v1 import inference_pb2 as pb
from tests.client.scripted import PATIENCE, ScriptedServer, busy, piece, status
from tests.support.server import REPOSITORY, wait_until

CONFIG = json.loads(Path(pagewarden.__file__).with_name("service_config.json").read_text())
ATTEMPTS = CONFIG["methodConfig"][0]["retryPolicy"]["maxAttempts"]


def refuse(error, *servers):
    for server in servers:
        server.messages, server.error = [], error


def by_name(address):
    return address.replace("127.0.0.1", "localhost")


def test_the_service_config_is_the_go_clients():
    assert json.loads((REPOSITORY / "clients/go/service_config.json").read_text()) == CONFIG


@pytest.mark.parametrize(
    "spell", [str, by_name, lambda a: a.replace("127.0.0.1", "[::ffff:127.0.0.1]")]
)
def test_calls_are_spread(connect, pair, spell):
    client = connect([spell(pair[0]), pair[1]])
    wait_until(lambda: {client.complete("Hi").text for _ in range(2)} == {"a", "b"})


def test_an_unhealthy_replica_gets_no_request_but_every_cancel(connect, pair, scripted):
    scripted.set_ready(False)
    scripted.live_ids = {"x"}
    client = connect(pair)
    assert {client.complete("Hi").text for _ in range(6)} == {"b"}
    assert (client.cancel("x").found, client.cancel("y").found) == (True, False)
    assert client.health()


def test_when_none_is_healthy_the_reason_is_still_given(connect, scripted, dead_address):
    scripted.set_ready(False)
    refuse(status("DRAINING"), scripted)
    client = connect([dead_address, scripted.address])
    with pytest.raises(pagewarden.DrainingError):
        client.complete("Hi")
    assert not client.health()
    assert not client.cancel("x").found


def test_requests_are_listed_from_every_replica_that_answers(
    connect, pair, scripted, other, dead_address
):
    def live(name, tenant, age):
        return pb.LiveRequest(request_id=name, tenant=tenant, age={"seconds": age})

    scripted.listing = [live("a", "one", 9), live("c", "two", 5), live("d", "one", 1)]
    other.listing = [live("b", "two", 7)]
    client = connect([dead_address, *pair])
    assert [each.request_id for each in client.list_requests()] == list("abcd")
    assert [each.request_id for each in client.list_requests(tenant="two")] == list("bc")
    other.error = status("PERMISSION_DENIED", grpc.StatusCode.PERMISSION_DENIED)
    with pytest.raises(pagewarden.PermissionDeniedError):
        client.list_requests(tenant="two")


def test_a_dns_name(connect, pair, scripted):
    scripted.live_ids = {"x"}
    client = connect(f"dns:///{by_name(scripted.address)}")
    assert client.complete("Hi").text == "a"
    assert client.cancel("x").found
    assert scripted.address in client.replicas()


def test_cancel_looks_a_name_up_anew_and_reaches_every_address(connect, scripted, monkeypatch):
    client = connect(f"dns:///{by_name(scripted.address)}")
    for ips in (["127.0.0.1"], ["127.0.0.1", "::ffff:127.0.0.1"]):  # two ways to one server
        records = [(0, 0, 0, "", (ip, 0)) for ip in ips]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, records=records, **__: records)
        scripted.headers.clear()
        client.cancel("x")
        assert len(scripted.headers) == len(ips)


@pytest.mark.parametrize(("retries", "sent"), [(None, 1), (True, ATTEMPTS)])
def test_one_server_is_retried_only_on_request(connect, scripted, retries, sent):
    refuse(busy(20), scripted)
    scripted.set_ready(False)
    with pytest.raises(pagewarden.CacheBusyError):
        connect(scripted.address, retries=retries).complete("Hi")
    assert len(scripted.requests) == sent


@pytest.mark.parametrize(
    ("error", "retries", "sent"),
    [
        (busy(20), None, ATTEMPTS + 2),
        (busy(20), False, 1),
        (status("EXCEEDS_CACHE_CAPACITY", grpc.StatusCode.FAILED_PRECONDITION), None, 1),
        (status("PROMPT_TOO_LONG", grpc.StatusCode.INVALID_ARGUMENT), None, 1),
    ],
)
def test_what_replicas_are_sent_again(connect, pair, scripted, other, error, retries, sent):
    refuse(error, scripted, other)
    with pytest.raises(pagewarden.PagewardenError) as caught:
        connect(pair, retries=retries).complete("Hi", max_queue_time=9)
    assert caught.value.code == error.code
    waits = [request.max_queue_time.seconds for request in scripted.requests + other.requests]
    assert (len(waits), waits.count(9)) == (sent, min(sent, ATTEMPTS))


def test_a_request_that_is_always_balanced_onto_a_full_replica_reaches_the_free_one(
    connect, pair, scripted, other
):
    refuse(busy(20), scripted)
    other.set_ready(False)
    assert connect(pair).complete("Hi").text == "b"
    assert len(scripted.requests) >= ATTEMPTS


def test_a_call_ends_when_its_last_replica_refuses_it_and_stops(connect, scripted, dead_address):
    """gRPC's own retries would leave this stream waiting for ever."""
    refuse(busy(300), scripted)

    def stop_after_refusing():
        wait_until(lambda: scripted.requests)
        scripted.stop(grace=PATIENCE)

    with ThreadPoolExecutor() as threads:
        threads.submit(stop_after_refusing)
        with pytest.raises(pagewarden.TransportError) as caught:
            connect([scripted.address, dead_address]).complete("Hi")
    assert caught.value.code == grpc.StatusCode.UNAVAILABLE


def test_without_retries_a_call_that_a_server_took_is_not_sent_again(connect, scripted):
    refuse(status("", domain=""), scripted)
    with pytest.raises(pagewarden.TransportError):
        connect(scripted.address, retries=False).complete("Hi")
    assert len(scripted.requests) == 1


def test_renewed_connections_lose_no_call_and_repeat_none():
    server = ScriptedServer(options=[("grpc.max_connection_age_ms", 30)])
    server.messages = [piece("a", last=True)]
    try:
        with pagewarden.Client(server.address) as client, ThreadPoolExecutor(4) as threads:
            texts = list(threads.map(lambda _: client.complete("Hi").text, range(2000)))
    finally:
        server.stop()
    assert texts.count("a") == len(server.requests) == 2000


def test_a_refused_stream_that_outlives_its_client_is_not_retried(connect, scripted):
    refuse(busy(20), scripted)
    client = connect(scripted.address, retries=True)
    stream = client.generate("Hi")
    wait_until(lambda: client.health() and scripted.requests)
    client.close()
    with pytest.raises(pagewarden.TransportError):
        next(stream)
    assert len(scripted.requests) == 1


def test_a_task_that_is_cancelled_in_a_pause_ends_its_stream(scripted):
    refuse(busy(3_600_000), scripted)

    async def read_twice():
        async with pagewarden.AsyncClient(scripted.address, retries=True) as client:
            stream = client.generate("Hi")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(stream), 0.2)
            with pytest.raises(pagewarden.TransportError):
                await anext(stream)

    asyncio.run(read_twice())


def test_dropping_a_stream_that_was_retried_cancels_it(connect, pair, scripted, other):
    refuse(busy(20), scripted)
    other.set_ready(False)
    other.hold = True
    gc.disable()
    try:
        assert next(connect(pair).generate("Hi")).text == "b"
        assert other.hung_up.wait(PATIENCE)
    finally:
        gc.enable()


def test_closing_a_stream_ends_its_pause(scripted):
    refuse(busy(3_600_000), scripted)
    with pagewarden.Client(scripted.address, retries=True) as client:
        stream = client.generate("Hi")
        threading.Timer(0.2, stream.close).start()
        assert list(stream) == []

    async def read():
        async with pagewarden.AsyncClient(scripted.address, retries=True) as client:
            stream = client.generate("Hi")
            asyncio.get_running_loop().call_later(0.2, stream.close)
            return [message async for message in stream]

    assert asyncio.run(read()) == []


def test_pushback_is_obeyed(connect, pair, scripted, other):
    refuse(busy(3_600_000), scripted, other)
    with pytest.raises(pagewarden.DeadlineExceededError):
        connect(pair).complete("Hi", timeout=0.5)
    assert len(scripted.requests + other.requests) <= 1


def test_a_stream_that_has_begun_is_never_repeated(connect, pair, scripted, other):
    scripted.error = other.error = status("DRAINING")
    with pytest.raises(pagewarden.DrainingError):
        connect(pair).complete("Hi")
    assert len(scripted.requests + other.requests) == 1


def test_an_oversize_request_is_sent_once(connect, pair, scripted, other):
    # These servers take the request and then refuse it as gRPC would, so that it can be counted.
    refuse(status("", grpc.StatusCode.RESOURCE_EXHAUSTED, domain=""), scripted, other)
    with pytest.raises(pagewarden.TransportError):
        connect(pair).complete("a" * (8 * 2**20 + 1))
    assert len(scripted.requests + other.requests) == 1
