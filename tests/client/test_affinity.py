"""Which calls prefer a replica, and when they leave it, counted on scripted servers."""

import hashlib
import socket
import threading

import grpc
import pytest

import pagewarden
from pagewarden import _silence
from pagewarden.v1 import inference_pb2 as pb
from tests.client.scripted import PATIENCE, ScriptedServer, busy, piece
from tests.support.server import wait_until

HEADER = "pagewarden-affinity"
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Ça va?"}]
LATER = [*OPENING, {"role": "assistant", "content": "Oui."}, {"role": "user", "content": "Bon."}]
KEYS = [str(number) for number in range(40)]


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@pytest.mark.parametrize(
    ("options", "hashed"),
    [
        ({"chat": OPENING}, "system\0Be brief.\0user\0Ça va?\0"),
        ({"chat": LATER}, "system\0Be brief.\0user\0Ça va?\0"),
        ({"chat": LATER, "affinity": "日本\r\n"}, "日本\r\n"),
        ({"prompt": "Hi", "affinity": "mine"}, "mine"),
        ({"chat": LATER, "affinity": ""}, None),
        ({"prompt": "Hi"}, None),
    ],
)
def test_the_header(connect, scripted, options, hashed):
    scripted.messages = [piece("a", last=True)]
    connect(scripted.address).complete(**options)
    assert scripted.headers[0].get(HEADER) == (hashed and digest(hashed))
    assert not scripted.requests[0].HasField("max_queue_time")  # a lone server has no rival


@pytest.mark.parametrize(
    ("affinity", "error"), [(7, TypeError), ("\ud800", pagewarden.InvalidRequestError)]
)
def test_an_affinity_must_be_text(connect, dead_address, affinity, error):
    with pytest.raises(error, match="affinity"):
        connect(dead_address).generate("Hi", affinity=affinity)


def test_clients_agree_on_each_values_replica(connect, pair):
    one, another = (
        [client.complete("Hi", affinity=key).text for key in KEYS]
        for client in (connect(pair), connect(pair[::-1]))
    )
    assert one == another
    assert set(one) == {"a", "b"}


def test_only_affinity_opens_a_second_channel(pair, monkeypatch):
    opened, open_channel = [], grpc.insecure_channel
    monkeypatch.setattr(grpc, "insecure_channel", lambda *a: opened.append(a) or open_channel(*a))
    with pagewarden.Client(pair) as client:
        client.complete("Hi")
    assert len(opened) == 1
    with pagewarden.Client(pair) as client:
        client.complete("Hi")
        client.complete(chat=OPENING)
    assert len(opened) == 3


@pytest.mark.parametrize(("own", "first"), [(None, 1000), (9, 1000), (0.25, 250), (0, 0)])
def test_the_preferred_replica_gets_one_short_chance(connect, pair, scripted, other, own, first):
    other.requests = scripted.requests
    for server in (scripted, other):
        server.messages, server.error = [], busy(1)
    with pytest.raises(pagewarden.CacheBusyError):
        connect(pair).complete(chat=OPENING, max_queue_time=own)
    waits = [
        each.max_queue_time.ToMilliseconds() if each.HasField("max_queue_time") else None
        for each in scripted.requests
    ]
    assert waits == [first, 0, 0, *[own and own * 1000] * 3, 0, 0]


def test_a_refused_call_is_offered_to_the_other_before_it_waits(connect, pair, scripted, other):
    client = connect(pair)
    first = client.complete(chat=OPENING).text
    preferred = {"a": scripted, "b": other}[first]
    preferred.messages, preferred.error = [], busy(1)
    for _ in range(8):
        assert client.complete(chat=OPENING, max_queue_time=9).text != first
    assert {each.max_queue_time.seconds for each in scripted.requests + other.requests} == {0, 1}


def test_a_call_that_none_runs_at_once_waits_away_from_the_preferred(
    connect, pair, scripted, other
):
    client = connect(pair)
    is_first = client.complete(chat=OPENING).text == "a"
    preferred, spare = (scripted, other) if is_first else (other, scripted)
    spare.set_ready(False)  # so that gRPC's pick would be the preferred one
    for server in (preferred, spare):
        server.messages, server.error = [], busy(1, replica_id=server.address)
    with pytest.raises(pagewarden.CacheBusyError):
        client.complete(chat=OPENING, max_queue_time=9)
    assert [each.max_queue_time.seconds for each in spare.requests[:2]] == [0, 9]


def test_in_a_large_fleet_only_a_few_get_an_offer(connect):
    servers, requests = [ScriptedServer() for _ in range(6)], []
    for server in servers:
        server.requests, server.error = requests, busy(1)
    try:
        with pytest.raises(pagewarden.CacheBusyError):
            connect([each.address for each in servers]).complete(chat=OPENING, max_queue_time=9)
    finally:
        for server in servers:
            server.stop()
    assert [each.max_queue_time.seconds for each in requests[:6]] == [1, 0, 0, 0, 0, 9]


def test_with_retries_off_chats_that_open_alike_are_spread(connect, pair):
    client = connect(pair, retries=False)
    wait_until(lambda: {client.complete(chat=OPENING).text for _ in range(2)} == {"a", "b"})


def test_with_retries_off_it_is_sent_once_and_unchanged(connect, pair, scripted, other):
    preferred = {"a": scripted, "b": other}[connect(pair).complete("Hi", affinity="x").text]
    preferred.messages, preferred.error = [], busy(1)
    with pytest.raises(pagewarden.CacheBusyError):
        connect(pair, retries=False).complete("Hi", affinity="x", max_queue_time=9)
    assert [each.max_queue_time.seconds for each in scripted.requests + other.requests] == [1, 9]


def test_replicas_that_are_dead_unhealthy_or_mute_are_passed_over(
    connect, pair, other, dead_address
):
    other.set_ready(False)
    with socket.create_server(("127.0.0.1", 0)) as mute:  # it never shakes hands
        client = connect([*pair, dead_address, f"127.0.0.1:{mute.getsockname()[1]}"])
        # gRPC's own limit on connecting is 20 seconds.
        assert {client.complete("Hi", affinity=key, timeout=15).text for key in KEYS} == {"a"}


class Stalling(ScriptedServer):
    """Answers a short attempt only once `speaks` is set. Notes each attempt's wait in `waits`."""

    def __init__(self, speaks, waits):
        super().__init__()
        self.messages = [piece("a", last=True)]
        self._speaks, self._waits = speaks, waits

    def Generate(self, request, context):
        self._stall(request)
        return super().Generate(request, context)

    def Score(self, request, context):
        self._stall(request)
        return pb.ScoreResponse()

    def _stall(self, request):
        self._waits.append(request.max_queue_time.seconds)
        if request.max_queue_time.seconds <= 1:
            self._speaks.wait(PATIENCE)


@pytest.mark.parametrize("method", ["complete", "score"])
@pytest.mark.parametrize("is_alive", [False, True])
def test_a_silent_replica_is_left_and_a_slow_one_is_not(connect, monkeypatch, method, is_alive):
    monkeypatch.setattr(_silence, "_PROBE_AFTER", 0.05)
    monkeypatch.setattr(_silence, "_PROBE_TIMEOUT", PATIENCE if is_alive else 0.1)
    speaks, waits = threading.Event(), []
    servers = [Stalling(speaks, waits), Stalling(speaks, waits)]
    for server in servers:
        server.health.on_check = (
            threading.Timer(0.1, speaks.set).start if is_alive else lambda: speaks.wait(PATIENCE)
        )
    client = connect([each.address for each in servers])
    try:
        getattr(client, method)(chat=OPENING, max_queue_time=9)
        assert speaks.is_set() == is_alive
        assert waits == ([1] if is_alive else [1, 0, 0, 9])
    finally:
        speaks.set()
        for server in servers:
            server.stop()
