"""Two real replicas, which both demand mutual TLS and an API key."""

import asyncio
import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice
from types import SimpleNamespace

import pytest

import pagewarden
from tests.client.scripted import PATIENCE
from tests.client.terminal import run, start
from tests.support.certificates import write_certificates
from tests.support.faults import Switches
from tests.support.server import ServerProcess, wait_until
from tests.support.streams import ids

KEY = "key-of-the-first-tenant-0123456789"
WHOLE_POOL = {"prompt_ids": ids(12), "max_tokens": 500, "ignore_eos": True}
SMALL = {"prompt": "Hi", "max_tokens": 2, "max_queue_time": 0}


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    """Only the first replica obeys `switches`."""
    folder = tmp_path_factory.mktemp("fleet")
    write_certificates(folder)
    (folder / "keys").write_text(f"first {KEY}\n")
    switches = Switches(folder)
    flags = {
        "cache_pages": 32,
        "tls_cert": folder / "server.pem",
        "tls_key": folder / "server.key",
        "tls_client_ca": folder / "ca.pem",
        "api_keys_file": folder / "keys",
    }
    tls = pagewarden.Tls(folder / "ca.pem", folder / "client.pem", folder / "client.key")
    with ExitStack() as stack:
        servers = [
            stack.enter_context(ServerProcess(tiny_model, **flags, **options))
            for options in (switches.server_options, {})
        ]
        yield SimpleNamespace(
            servers=servers,
            addresses=[server.ready().address for server in servers],
            switches=switches,
            tls=tls,
            access={"api_key": KEY, "tls": tls},
            env={
                "PAGEWARDEN_API_KEY": KEY,
                "PAGEWARDEN_CLIENT_TLS_CA": str(tls.ca),
                "PAGEWARDEN_CLIENT_TLS_CERT": str(tls.cert),
                "PAGEWARDEN_CLIENT_TLS_KEY": str(tls.key),
            },
        )


@pytest.fixture
def replicas(fleet):
    """A client of each. Both ledgers must return to idle."""
    with pagewarden.Client(fleet.addresses, **fleet.access) as client:
        each = list(client.replicas().values())
        yield each
        for replica in each:
            wait_until(lambda replica=replica: not replica.cache_stats().running_requests)
            stats = replica.cache_stats()
            assert stats.used_pages == stats.reserved_pages == stats.queued_requests == 0
            assert stats.free_pages + stats.cached_pages == stats.total_pages


@pytest.fixture
def hog(fleet, replicas):
    """Fills the first replica."""
    with fleet.switches.on("slow"), replicas[0].generate(**WHOLE_POOL) as stream:
        next(stream)
        yield stream


def test_with_one_full_every_request_succeeds_on_the_other(fleet, replicas, hog):
    with (
        pagewarden.Client(fleet.addresses, **fleet.access) as client,
        ThreadPoolExecutor(24) as pool,
    ):
        answers = list(pool.map(lambda _: client.complete(**SMALL), range(24)))
    assert {each.choices[0].replica_id for each in answers} == {
        replicas[1].cache_stats().replica_id
    }


def test_the_same_for_concurrent_tasks(fleet, replicas, hog):
    async def ask():
        async with pagewarden.AsyncClient(fleet.addresses, **fleet.access) as client:
            return await asyncio.gather(*(client.complete(**SMALL) for _ in range(24)))

    answered_by = {each.choices[0].replica_id for each in asyncio.run(ask())}
    assert answered_by == {replicas[1].cache_stats().replica_id}


def test_cancel_finds_its_request(fleet, connect, hog):
    outcome = connect(fleet.addresses[::-1], **fleet.access).cancel(hog.request_id)
    *_, last = hog
    assert (outcome.found, outcome.replica_id) == (True, last.replica_id)
    assert last.finish_reason == pagewarden.FinishReason.FINISH_REASON_CANCELLED


def test_host_names_are_checked_against_the_certificate(fleet, connect):
    named = [address.replace("127.0.0.1", "localhost") for address in fleet.addresses]
    for address in (named, f"dns:///{named[0]}"):
        client = connect(address, **fleet.access)
        assert client.model_info().context_window
        assert not client.cancel("nobody").found
    wrong = dataclasses.replace(fleet.tls, server_name="another.invalid")
    with pytest.raises(pagewarden.TransportError):
        connect(fleet.addresses, api_key=KEY, tls=wrong).complete(**SMALL)


@pytest.mark.parametrize("key", [None, "not-the-key"])
def test_a_key_is_needed_except_for_health(fleet, connect, key):
    client = connect(fleet.addresses, api_key=key, tls=fleet.tls)
    with pytest.raises(pagewarden.UnauthenticatedError):
        client.complete(**SMALL)
    with pytest.raises(pagewarden.UnauthenticatedError):
        client.cancel("nobody")
    assert client.health()


def test_a_client_certificate_is_needed(fleet, connect):
    with pytest.raises(pagewarden.TransportError):
        connect(fleet.addresses[0], api_key=KEY, tls=pagewarden.Tls(fleet.tls.ca)).health()


def test_stats_shows_every_replica(fleet):
    result = run(",".join(fleet.addresses), "stats", "--json", env=fleet.env)
    assert len({json.loads(line)["replica_id"] for line in result.stdout.splitlines()}) == 2


def test_with_one_killed_requests_succeed_and_top_goes_on(fleet):
    """Last, since it leaves one replica."""
    arguments = ["top", "--json", "--interval=0.1", "--timeout=30"]
    with (
        pagewarden.Client(fleet.addresses, **fleet.access) as client,
        start(",".join(fleet.addresses), *arguments, env=fleet.env) as top,
    ):
        try:
            refreshes = (json.loads(line)["replicas"] for line in top.stdout)
            assert all("stats" in replica for replica in next(refreshes))
            client.complete(**SMALL)
            fleet.servers[0].process.kill()
            fleet.servers[0].process.wait(PATIENCE)
            assert len({client.complete(**SMALL).choices[0].replica_id for _ in range(6)}) == 1
            assert any(
                "error" in dead and live["tokens_per_second"]
                for dead, live in islice(refreshes, 300)
            )
        finally:
            top.kill()
