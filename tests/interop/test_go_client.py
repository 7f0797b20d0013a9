"""The Go client against real servers. The assertions are in clients/go/*_test.go."""

import os
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import pytest

import pagewarden
from tests.client.names import Name
from tests.interop.harness import free_address
from tests.support.adapters import write_adapter
from tests.support.certificates import write_certificates
from tests.support.checkpoints import TOOL_MODEL
from tests.support.faults import Switches
from tests.support.programs import require
from tests.support.server import REPOSITORY, ServerProcess, wait_until

MODULE = REPOSITORY / "clients" / "go"
ROOM_FOR_CHATS = 1024  # pages


class Replica(NamedTuple):
    server: ServerProcess
    switches: Switches
    release: Callable[[], None]  # turns off the switches that it was started with


def run(*command, **variables):
    # Without the caller's collector, which the example would export to.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    result = subprocess.run(
        command, cwd=MODULE, env=inherited | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    path = tmp_path_factory.mktemp("go") / "tests"
    run(require("go"), "test", "-c", "-tags=interop", "-o", path)
    return path


@pytest.fixture(scope="module")
def go_test(binary):
    def go_test(name, *servers, **variables):
        for position, server in zip(("FIRST", "SECOND", "THIRD"), servers, strict=False):
            variables[f"{position}_REPLICA"] = server.address
            variables[f"{position}_PID"] = str(server.process.pid)
        output = run(binary, f"-test.run=^Test{name}$", "-test.v", "-test.timeout=2m", **variables)
        print(output)
        assert f"--- PASS: Test{name} " in output

    return go_test


@pytest.fixture(scope="module")
def replica_on(go_test, tiny_model, tmp_path_factory):
    @contextmanager
    def replica_on(address, *held, **flags):
        switches = Switches(tmp_path_factory.mktemp("switches"))
        options = {"listen": address, "cache_pages": 32, "max_running": 32, "drain_timeout": 600}
        options |= flags
        with ExitStack() as holds:
            for name in held:
                holds.enter_context(switches.on(name))
            with ServerProcess(tiny_model, **options, **switches.server_options) as server:
                yield Replica(server, switches, holds.close)

    return replica_on


def beside(replica, host):
    """Replicas behind one DNS name share a port."""
    return f"{host}:{replica.server.address.rpartition(':')[2]}"


@pytest.fixture(scope="module")
def shared_pair(replica_on):
    with replica_on("127.0.0.1:0") as first, replica_on(beside(first, "127.0.0.2")) as second:
        first.server.ready()
        second.server.ready()
        yield first, second


@pytest.fixture
def pair(shared_pair):
    yield shared_pair
    for replica in shared_pair:
        replica.server.assert_idle()


@pytest.fixture(scope="module")
def trio(replica_on):
    roomy = partial(replica_on, cache_pages=ROOM_FOR_CHATS)
    with (
        roomy("127.0.0.1:0") as first,
        roomy(beside(first, "127.0.0.2")) as second,
        roomy(beside(first, "127.0.0.3")) as third,
    ):
        yield [replica.server.ready() for replica in (first, second, third)]


def test_with_no_real_server():
    run(require("go"), "test", "-count=1", "-timeout=2m", ".")


@pytest.mark.parametrize(
    "name",
    [
        "Stream",
        "ConstraintsTruncationAndPromptLogprobs",
        "RollingAndScore",
        "QuoteAndTokenize",
        "Refusals",
        "ToolsNotSupported",
    ],
)
def test_one_replica(go_test, pair, name):
    go_test(name, pair[0].server)


@pytest.mark.parametrize(
    "name",
    [
        "Busy",
        "LeavingCancels",
        "LeavingManyCancels",
        "CancelFindsItsRequest",
        "NewReplicaIsFound",
        "PreferredIsBusy",
        "DeadlineTellsTheLastRefusal",
    ],
)
def test_while_requests_run(go_test, pair, name):
    with ExitStack() as stack:
        for replica in pair:
            stack.enter_context(replica.switches.on("slow"))
        go_test(name, *(replica.server for replica in pair))


@pytest.mark.parametrize("name", ["AllFinishWithRetriesUntilDeadline", "PreferredIsSilent"])
def test_two_replicas(go_test, pair, name):
    go_test(name, *(replica.server for replica in pair))


def test_adapters(go_test, launch, tiny_model, tmp_path):
    go_test("Adapters", launch(adapter=f"tuned={write_adapter(tiny_model, tmp_path)}").ready())


def test_a_slow_replica_gets_fewer_calls(go_test, pair):
    with pair[0].switches.on("slow"):
        go_test("LoadReportsSteerCalls", *(replica.server for replica in pair))


def test_a_loop_of_question_call_result_and_answer(go_test, launch):
    go_test("ToolLoop", launch(TOOL_MODEL, cache_pages=64, quantize="int8").ready())


def test_with_one_replica_full_every_request_succeeds_on_the_other(go_test, pair):
    with pair[0].switches.on("hold_step"):
        go_test("OneFull", *(replica.server for replica in pair))


def test_with_one_replica_killed_new_requests_succeed(go_test, pair, replica_on):
    with replica_on(beside(pair[0], "127.0.0.3")) as doomed:
        go_test("OneKilled", doomed.server.ready(), pair[1].server)


def test_a_replica_says_that_it_is_loading_and_later_draining(go_test, pair, replica_on):
    with replica_on(beside(pair[0], "127.0.0.3"), "hold_start") as doomed:
        go_test("Starting", doomed.server)
        doomed.release()
        with doomed.switches.on("slow"):
            go_test("Draining", doomed.server.ready(), pair[1].server)
        assert doomed.server.process.wait(60) == 0


def test_a_rolling_restart_loses_no_request_in_either_client(binary, pair, replica_on, monkeypatch):
    successors = [replica.server for replica in pair]
    with ExitStack() as stack:
        hosts = ("127.0.0.3", "127.0.0.4")
        started = [stack.enter_context(replica_on(beside(pair[0], host))) for host in hosts]
        serving = [replica.server.ready() for replica in started]
        name = Name(monkeypatch, *serving)
        client = stack.enter_context(pagewarden.Client(f"dns:///{name}"))
        go = subprocess.Popen(
            [binary, "-test.run=^TestRollingRestart$", "-test.timeout=2m"],
            env=os.environ | {"FIRST_REPLICA": serving[0].address},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        stack.enter_context(go)

        def publish():
            name.publish(*serving)
            print(*(server.address for server in serving), file=go.stdin, flush=True)
            assert go.stdout.readline() == "published\n"

        def call_until(done):
            while not done.is_set():
                client.complete("Hi", max_tokens=2, timeout=60)
                client.quote("Hi", max_tokens=2, timeout=60)
                time.sleep(0.01)

        publish()
        threads, done = stack.enter_context(ThreadPoolExecutor(2)), threading.Event()
        stack.callback(done.set)
        callers = [threads.submit(call_until, done) for _ in range(2)]
        for successor in successors:
            serving.append(successor)
            publish()
            serving[0].terminate()
            assert serving.pop(0).process.wait(60) == 0
            publish()
        done.set()
        for caller in callers:
            caller.result()
        assert client.model_info().context_window
        assert go.communicate()[0] == "PASS\n"


def test_retries_outlast_a_servers_start(binary, replica_on):
    address = free_address()
    command = [binary, "-test.run=^TestRetriesOutlastAStart$", "-test.timeout=2m"]
    variables = os.environ | {"FIRST_REPLICA": address}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as go:
        assert go.stdout.readline() == "calling\n"
        with replica_on(address):
            assert go.communicate()[0] == "PASS\n"


def test_chats_return_to_their_cache(go_test, trio):
    go_test("ChatsReturnToTheirCache", *trio)


def test_chats_finish_when_a_replica_is_killed_between_turns(go_test, trio, replica_on):
    with replica_on("127.0.0.4:0", cache_pages=ROOM_FOR_CHATS) as doomed:
        go_test("ChatsOutliveTheirReplica", doomed.server.ready(), *trio[1:])


def test_go_and_python_prefer_the_same_replicas(go_test, trio):
    with pagewarden.Client([server.address for server in trio]) as client:
        answers = [client.complete("Hi", max_tokens=1, affinity=str(i)) for i in range(100)]
    preferred = [answer.choices[0].replica_id for answer in answers]
    assert len(set(preferred)) == 3
    go_test("RingIsPythons", *trio, PREFERRED=",".join(preferred))


def test_tenants(go_test, replica_on, tmp_path):
    suffix = "-0123456789abcdef" * 2
    terms = {"ops": "operator = true", "search": "", "mail": "max_share = 0.5\nmax_queue = 1"}
    tenants = tmp_path / "tenants.toml"
    tenants.write_text(
        "".join(f'[tenants.{name}]\nkeys = ["{name}{suffix}"]\n{terms[name]}\n' for name in terms)
    )
    with (
        replica_on("127.0.0.1:0", "slow", tenants_file=tenants) as first,
        replica_on(beside(first, "127.0.0.2"), "slow", tenants_file=tenants) as second,
        socket.socket() as nobody,
    ):
        nobody.bind(("127.0.0.1", 0))  # it does not listen, so it refuses connections
        variables = {"KEY_SUFFIX": suffix, "NOBODY": f"127.0.0.1:{nobody.getsockname()[1]}"}
        servers = [first.server.ready(), second.server.ready()]
        with pagewarden.Client([each.address for each in servers], api_key=f"ops{suffix}") as ops:
            for name in ("ListRequests", "OperatorsCancel", "TenantsLimits"):
                go_test(name, *servers, **variables)
                wait_until(lambda: not ops.list_requests())


def test_mutual_tls_and_a_key(go_test, launch, tmp_path):
    write_certificates(tmp_path)
    key = "0123456789abcdef" * 2
    (tmp_path / "keys").write_text(f"tenant {key}\n")
    server = launch(
        cache_pages=32,
        tls_cert=tmp_path / "server.pem",
        tls_key=tmp_path / "server.key",
        tls_client_ca=tmp_path / "ca.pem",
        api_keys_file=tmp_path / "keys",
    )
    go_test("Access", server.ready(), CERTIFICATES=str(tmp_path), API_KEY=key)


def test_the_example_streams_a_chat(pair):
    server = pair[0].server
    before = server.client.cache_stats().completion_tokens
    text = run(require("go"), "run", "./example", "-server", server.address, "-prompt", "Hi")
    assert text.endswith("\n")
    assert server.client.cache_stats().completion_tokens > before
