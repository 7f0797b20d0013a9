"""What an address means: its replicas, as its name changes, and with a proxy variable set."""

import gc
import json
import socket
import threading

import grpc
import psutil
import pytest

import pagewarden
from tests.client.names import Name
from tests.client.scripted import PATIENCE, ScriptedServer, piece, status
from tests.support.server import REPOSITORY, wait_until

TARGETS = json.loads((REPOSITORY / "clients/go/testdata/targets.json").read_text())


@pytest.fixture
def old(scripted):
    scripted.messages = [piece("old", last=True)]
    return scripted


@pytest.fixture
def new(old):
    server = ScriptedServer(old.address.replace("127.0.0.1", "127.0.0.2"))
    server.messages = [piece("new", last=True)]
    server.ledger.replica_id = "new"
    yield server
    server.stop()


@pytest.fixture
def quick_lookups(monkeypatch):
    monkeypatch.setattr("pagewarden._base.LOOKUP_INTERVAL", 0.02, raising=False)


@pytest.fixture
def proxy(monkeypatch):
    """A port that the proxy variable names. It answers nothing."""
    for variable in ("grpc_proxy", "no_grpc_proxy", "no_proxy"):
        monkeypatch.delenv(variable, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{listener.getsockname()[1]}")
        listener.settimeout(PATIENCE)
        yield listener


def drain(server):
    server.set_ready(False)
    server.messages, server.error = [], status("DRAINING")


@pytest.mark.parametrize(("target", "replicas"), TARGETS["accepted"].items())
def test_a_target_has_the_replicas_that_it_has_in_go(target, replicas):
    with pagewarden.Client(target) as client:
        assert list(client.replicas()) == replicas


@pytest.mark.parametrize("target", [*TARGETS["refused"], [], ["a", "b"], ["a:1", "b:99999"]])
def test_a_bad_target(target):
    with pytest.raises(ValueError, match="address"):
        pagewarden.Client(target)


def test_a_name_with_several_addresses_is_a_fleet(connect, old, new, monkeypatch):
    client = connect(str(Name(monkeypatch, old, new)))
    new.live_ids = {"x"}
    wait_until(lambda: {client.complete("Hi").text for _ in range(2)} == {"old", "new"}, PATIENCE)
    assert client.cancel("x").found


def test_an_address_of_each_family_is_one_server(connect, old, monkeypatch):
    records = [(0, 0, 0, "", (ip, 0)) for ip in ("::1", "127.0.0.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: records)
    address = old.address.replace("127.0.0.1", "localhost")
    client = connect(address)
    assert (list(client.replicas()), client.complete("Hi").text) == ([address], "old")


@pytest.mark.parametrize("form", ["{name}", "dns:///{name}", "{name},{dead}"])
@pytest.mark.parametrize("method", ["complete", "cache_stats"])
def test_a_draining_replicas_successor_is_found_at_once(
    connect, old, new, dead_address, monkeypatch, form, method
):
    name = Name(monkeypatch, old)
    client = connect(form.format(name=name, dead=dead_address))
    assert client.complete("Hi").text == "old"
    name.publish(new)
    drain(old)
    if method == "complete":
        assert client.complete("Hi").text == "new"
    else:
        assert client.cache_stats().replica_id == "new"


def test_a_call_that_a_stopping_server_cancels_moves_on(connect, old, new):
    old.messages, old.error = [], status("", grpc.StatusCode.CANCELLED, domain="")
    client = connect([old.address, new.address])
    wait_until(lambda: client.complete("Hi").text == "new" and len(old.requests) > 2)


@pytest.mark.usefixtures("quick_lookups")
def test_a_new_replica_gets_calls_while_the_old_one_is_well(connect, old, new, monkeypatch):
    name = Name(monkeypatch, old)
    client = connect(f"dns:///{name}")
    assert client.complete("Hi").text == "old"
    name.publish(old, new)
    wait_until(lambda: client.complete("Hi").text == "new", PATIENCE)


@pytest.mark.usefixtures("quick_lookups")
def test_a_stream_outlives_a_change_and_its_connection_ends_with_it(connect, old, new, monkeypatch):
    def connections_to_old():
        peers = [each.raddr for each in psutil.Process().net_connections() if each.raddr]
        return [f"{ip.removeprefix('::ffff:')}:{port}" for ip, port in peers].count(old.address)

    name = Name(monkeypatch, old)
    client = connect(f"dns:///{name}")
    old.messages, old.hold = [piece("a")], True
    stream = client.generate("Hi")
    next(stream)
    name.publish(new)
    wait_until(lambda: client.replicas() and client.complete("Hi").text == "new")
    gc.collect()
    assert not old.hung_up.is_set()
    old.hung_up.set()
    assert list(stream) == []
    del stream
    wait_until(lambda: gc.collect() >= 0 and not connections_to_old())


def test_a_name_that_stops_resolving_keeps_its_replicas(connect, old, monkeypatch):
    name = Name(monkeypatch, old)
    client = connect(f"dns:///{name}")
    name.publish()
    assert list(client.replicas()) == [old.address]
    assert client.complete("Hi").text == "old"


@pytest.mark.usefixtures("quick_lookups")
@pytest.mark.parametrize("closes", [True, False])
def test_a_client_that_is_closed_or_dropped_leaves_no_thread(closes):
    before = set(threading.enumerate())
    client = pagewarden.Client("localhost:1")
    [follower] = set(threading.enumerate()) - before
    if closes:
        client.close()
    else:
        del client
    follower.join(PATIENCE)
    assert not follower.is_alive()


@pytest.mark.parametrize(
    "form",
    ["127.0.0.1:{0}", "localhost:{0}", "dns:///localhost:{0}", "127.0.0.1:{0} localhost:{0}"],
)
def test_loopback_and_replicas_are_not_sent_to_a_proxy(connect, old, proxy, form):
    client = connect(form.format(old.address.rpartition(":")[2]).split())
    assert client.complete("Hi", timeout=5).text == "old"
    assert client.health(timeout=5)


def test_one_remote_server_is_still_reached_through_the_proxy(old, proxy, monkeypatch):
    Name(monkeypatch, old).publish()  # only the proxy could resolve it
    with (
        pagewarden.Client("remote.invalid:1") as client,
        client.generate("Hi"),
        proxy.accept()[0] as tunnel,
    ):
        assert tunnel.recv(24) == b"CONNECT remote.invalid:1"
