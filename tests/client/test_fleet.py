"""What affinity, load reports and patience gain, on three real replicas."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

import pagewarden
from tests.gateway.harness import CHAT, GatewayProcess, Http
from tests.support.faults import Switches
from tests.support.server import ServerProcess, wait_until

CHATS, TURNS, PLACES = 12, 10, 4
SMALL = {"prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
HOG = {"prompt": "Hi", "n": PLACES, "max_tokens": 500, "ignore_eos": True}


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    """Only the first replica obeys `switches`."""
    switches = Switches(tmp_path_factory.mktemp("switches"))
    flags = {"cache_pages": 512, "max_running": PLACES, "max_queue": 2}
    with ExitStack() as stack:
        servers = [
            stack.enter_context(ServerProcess(tiny_model, **flags, **options))
            for options in (switches.server_options, {}, {})
        ]
        addresses = [server.address for server in servers]
        gateway = stack.enter_context(GatewayProcess(",".join(addresses)))
        first, *_ = [server.ready() for server in servers]
        yield SimpleNamespace(
            servers=servers,
            addresses=addresses,
            switches=switches,
            first=first.client,
            first_id=first.client.cache_stats().replica_id,
            client=stack.enter_context(pagewarden.Client(addresses)),
            gateway=Http(gateway),
        )


def turn_by_client(client, chat, salt, **options):
    answer = client.complete(chat=chat, max_tokens=3, temperature=0, cache_salt=salt, **options)
    usage = answer.usage
    return answer.text, usage.prompt_tokens - usage.cached_tokens + usage.completion_tokens


def turn_by_gateway(gateway, chat, salt):
    reply = gateway.post(CHAT, messages=chat, max_tokens=3, temperature=0, cache_salt=salt).json()
    cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    return reply["choices"][0]["message"]["content"], reply["usage"]["total_tokens"] - cached


def rounds(take_turn, salt):
    """Gives every chat its next turn, and yields the tokens computed for that."""
    chats = [[] for _ in range(CHATS)]
    for turn in range(TURNS):
        computed = 0
        # In a new order, or a plain rotation would bring each of twelve chats to its replica.
        for number in [*range(turn, CHATS), *range(turn)]:
            chats[number].append({"role": "user", "content": f"{number}: tell me a story, {turn}"})
            text, tokens = take_turn(chats[number], salt)
            chats[number].append({"role": "assistant", "content": text})
            computed += tokens
        yield computed


@pytest.fixture(scope="module")
def on_one_replica(fleet):
    return sum(rounds(partial(turn_by_client, fleet.first), "alone"))


def test_chats_compute_what_one_replica_would(fleet, on_one_replica):
    by_client = partial(turn_by_client, fleet.client)
    assert sum(rounds(by_client, "client")) <= 1.15 * on_one_replica
    assert sum(rounds(partial(turn_by_gateway, fleet.gateway), "http")) <= 1.15 * on_one_replica
    assert sum(rounds(partial(by_client, affinity=""), "scattered")) > 1.3 * on_one_replica


def replica_of(client, **options):
    return client.complete(**SMALL, **options).choices[0].replica_id


def test_a_busy_preferred_replica_is_left_and_then_returned_to(fleet, connect):
    client = connect(fleet.addresses)
    key = next(k for k in map(str, count()) if replica_of(client, affinity=k) == fleet.first_id)
    with fleet.switches.on("slow"), fleet.first.generate(**HOG) as hog:
        next(hog)
        assert replica_of(client, affinity=key, max_queue_time=0) != fleet.first_id
        [listed] = client.list_requests()
        assert listed.request_id == hog.request_id
    fleet.servers[0].assert_idle()
    assert replica_of(client, affinity=key) == fleet.first_id


def test_load_reports_move_calls_away_from_a_slow_replica(fleet):
    def is_spared():
        calls = Counter(replica_of(client) for _ in range(30))  # in turn, it would get 10
        return len(calls) == 3 and calls[fleet.first_id] <= 4

    with pagewarden.Client(fleet.addresses) as client, fleet.switches.on("slow"):
        seen = set()
        wait_until(lambda: seen.add(replica_of(client)) or len(seen) == 3)
        wait_until(is_spared)


def test_fifty_patient_requests_all_get_through_a_tiny_queue(fleet):
    def finished(retries):
        def ask(_):
            with suppress(pagewarden.CacheBusyError):
                return client.complete(**SMALL, timeout=120)

        with (
            pagewarden.Client(fleet.addresses[0], retries=retries) as client,
            ThreadPoolExecutor(50) as threads,
        ):
            return len(list(filter(None, threads.map(ask, range(50)))))

    with fleet.switches.on("slow"):
        assert finished(retries=False) < 50
        assert finished(retries="until_deadline") == 50


def test_every_chat_finishes_when_a_replica_is_killed_between_turns(fleet, on_one_replica):
    """Last, since it leaves two replicas."""
    by_client = rounds(partial(turn_by_client, fleet.client), "client, with a loss")
    by_gateway = rounds(partial(turn_by_gateway, fleet.gateway), "http, with a loss")
    computed = []
    for both in zip(by_client, by_gateway, strict=True):
        computed.append(both)
        if len(computed) == TURNS // 2:
            fleet.servers[2].process.kill()
    # Even if every chat was on it, each has computed its first half once more, and no more.
    assert max(map(sum, zip(*computed, strict=True))) <= 1.5 * on_one_replica
