"""Tenants on one real server: their shares, their limits, and what each can see."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.request import urlopen

import grpc
import pytest
from prometheus_client.parser import text_string_to_metric_families

import pagewarden
from pagewarden._transport import typed_errors
from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceStub
from pagewarden_service import limits
from pagewarden_service.rpc.pacing import RefusalPacer
from pagewarden_service.telemetry.tenant_metrics import MAX_NAMED_TENANTS, OTHERS
from tests.support.server import ServerProcess, wait_until
from tests.support.streams import finish, ids

SETTINGS = {
    "double": "weight = 2",
    "flood": "",
    "limited": "max_share = 0.25\nmax_queue = 1",
    "ops": "operator = true",
    "quiet": "",
} | {f"team-{number}": "" for number in range(MAX_NAMED_TENANTS)}
MAX_RUNNING, MAX_QUEUE = 3, 12
LONG = {"prompt_ids": ids(8), "max_tokens": 200, "ignore_eos": True}  # 13 pages


def key_of(tenant):
    return f"7f3A9c0b7e5d1a48{tenant}"


@pytest.fixture(scope="module")
def shared(tiny_model, tmp_path_factory, switches):
    path = tmp_path_factory.mktemp("tenants") / "tenants.toml"
    path.write_text(
        "".join(f'[tenants.{n}]\nkeys = ["{key_of(n)}"]\n{more}\n' for n, more in SETTINGS.items())
    )
    flags = {"cache_pages": 64, "max_running": MAX_RUNNING, "max_queue": MAX_QUEUE}
    flags |= {"tenants_file": path, "metrics_listen": "127.0.0.1:0"}
    with ServerProcess(tiny_model, **flags, **switches.server_options) as process:
        yield process.ready()


@pytest.fixture
def as_tenant(shared):
    with ExitStack() as stack:

        def connect(tenant):
            return stack.enter_context(pagewarden.Client(shared.address, api_key=key_of(tenant)))

        yield connect
    with pagewarden.Client(shared.address, api_key=key_of("ops")) as ops:
        wait_until(lambda: not ops.list_requests())
        assert not any(each.pages for each in ops.cache_stats().tenants)


@pytest.fixture
def call(shared):
    """Calls an RPC with no client of ours."""
    with grpc.insecure_channel(shared.address) as channel:

        def as_tenant(tenant, name, request):
            method = getattr(InferenceServiceStub(channel), name)
            return method(request, metadata=[("authorization", f"Bearer {key_of(tenant)}")])

        yield as_tenant


def start(client, count, **options):
    """Sends requests one after another, each once the server has taken the one before."""
    streams = []
    for _ in range(count):
        streams.append(client.generate(**LONG | options))
        wait_until(lambda: states(client).get(streams[-1].request_id, 1) > 1)
    return streams


def states(client):
    return {each.request_id: each.state for each in client.list_requests()}


def busy(client, **options):
    with pytest.raises(pagewarden.CacheBusyError) as raised:
        client.complete(**LONG | options)
    return raised.value


async def flooding(server, callers, work):
    """Runs `work` while each tenant's callers send as fast as they are answered."""

    async def flood(client):
        while True:
            with suppress(pagewarden.CacheBusyError):
                await client.complete(**LONG | {"max_tokens": 12}, priority=2**31 - 1)

    clients = {
        name: pagewarden.AsyncClient(server.address, api_key=key_of(name)) for name in callers
    }
    tasks = [asyncio.create_task(flood(clients[n])) for n in callers for _ in range(callers[n])]
    try:
        return await asyncio.to_thread(work)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await asyncio.gather(*(client.close() for client in clients.values()))


def test_a_quiet_tenant_finishes_every_request_beside_a_flood(shared, as_tenant):
    quiet = as_tenant("quiet")

    def ask():
        shared.wait_for("request", tenant="flood", cause="queue_full")
        return [quiet.complete(**LONG | {"max_tokens": 2}) for _ in range(100)]

    answers = asyncio.run(flooding(shared, {"flood": 10 * MAX_RUNNING}, ask))
    assert [each.choices[0].usage.completion_tokens for each in answers] == [2] * 100


def test_saturating_tenants_get_tokens_by_their_weights(shared, as_tenant, switches):
    ops = as_tenant("ops")

    def tokens():
        return {each.tenant: each.completion_tokens for each in ops.cache_stats().tenants}

    def measure():
        wait_until(lambda: ops.cache_stats().queued_requests >= MAX_QUEUE - 2)
        before = tokens()
        wait_until(lambda: tokens()["flood"] > before["flood"] + 1500)
        return {tenant: count - before[tenant] for tenant, count in tokens().items()}

    with switches.on("unhurried"):  # so that the callers keep up
        got = asyncio.run(flooding(shared, {"double": 8, "flood": 6}, measure))
    assert got["double"] / got["flood"] == pytest.approx(2, rel=0.1)


def test_a_full_queue_refuses_the_tenant_with_most_in_it(as_tenant, switches):
    flood, quiet = as_tenant("flood"), as_tenant("quiet")
    with switches.on("hold_step"):
        *_, last = kept = start(flood, MAX_RUNNING + MAX_QUEUE)
        [mine] = start(quiet, 1, max_tokens=1)
        with pytest.raises(pagewarden.CacheBusyError, match="the queue is full"):
            next(last)
        assert busy(flood).required_pages == 13
        # These would raise if they were read, and are refused before that.
        with switches.on("raise_encode_prompt"), switches.on("raise_compile"):
            assert busy(flood, prompt_ids=None, prompt="word " * 300).required_pages == 0
            assert busy(flood, ignore_eos=None, regex="a+").metadata["cause"] == "queue_full"
        for stream in kept:
            stream.close()
    assert finish(mine).choices[0].token_ids


def test_a_tenant_is_held_to_its_share_and_its_queue(as_tenant, switches):
    limited = as_tenant("limited")
    with pytest.raises(pagewarden.ExceedsCacheCapacityError, match="this tenant may take 16"):
        limited.complete(**LONG | {"max_tokens": 300})
    assert limited.quote(prompt_ids=ids(8)).max_tokens == 16 * 16 - 8
    with switches.on("hold_step"):
        streams = start(limited, 1)
        assert busy(limited, max_queue_time=0).metadata["cause"] == "tenant_share"
        streams += start(limited, 1)
        assert busy(limited).metadata["cause"] == "tenant_queue_full"
        assert as_tenant("quiet").quote(**LONG).fits_now
        [own] = limited.cache_stats().tenants
    assert (own.pages, own.max_pages, own.running_requests, own.queued_requests) == (13, 16, 1, 1)
    assert all(finish(stream).choices for stream in streams)


def test_a_tenant_lists_its_own_requests_and_an_operator_all(as_tenant, call, switches):
    flood, quiet, ops = map(as_tenant, ("flood", "quiet", "ops"))
    with switches.on("hold_step"), switches.on("hold_encode_prompt"):
        streams = start(flood, 4) + start(quiet, 1, request_id="mine")
        streams.append(quiet.generate("A secret", request_id="unread"))
        wait_until(lambda: "unread" in states(quiet))
        assert states(quiet) == {
            "mine": pb.REQUEST_STATE_QUEUED,
            "unread": pb.REQUEST_STATE_PREPARING,
        }
        first = call("ops", "ListRequests", pb.ListRequestsRequest(page_size=4))
        streams[3].close()  # the request that the token stands on
        wait_until(lambda: len(states(flood)) == 3)
        rest = call("ops", "ListRequests", pb.ListRequestsRequest(page_token=first.next_page_token))
        assert len(ops.list_requests(tenant="flood")) == 3
        in_order = [stream.request_id for stream in streams]
        del streams
    listed = [*first.requests, *rest.requests]
    assert ([each.request_id for each in listed], rest.next_page_token) == (in_order, "")
    oldest = listed[0]
    assert (oldest.tenant, oldest.state) == ("flood", pb.REQUEST_STATE_RUNNING)
    assert (oldest.used_pages, oldest.reserved_pages, oldest.prompt_tokens) == (1, 12, 8)
    assert oldest.age.ToNanoseconds() > listed[3].age.ToNanoseconds() > 0
    assert b"secret" not in rest.SerializeToString()


@pytest.mark.parametrize(
    "field", [{"page_size": 0}, {"page_token": "elsewhere/1"}, {"tenant": "x" * 129}], ids=list
)
def test_a_bad_listing_is_refused_by_its_field(call, field):
    with pytest.raises(pagewarden.InvalidRequestError) as raised, typed_errors():
        call("ops", "ListRequests", pb.ListRequestsRequest(**field))
    assert raised.value.violations.keys() == field.keys()


def test_only_an_operator_cancels_the_requests_of_others(shared, as_tenant, switches):
    flood, quiet, ops = map(as_tenant, ("flood", "quiet", "ops"))
    with switches.on("slow"), ThreadPoolExecutor() as threads:
        streams = start(flood, MAX_RUNNING)
        scoring = threads.submit(flood.score, "Hi", [" there"])
        *_, score = wait_until(lambda: len(found := flood.list_requests()) > MAX_RUNNING and found)
        target = streams[0].request_id
        with pytest.raises(pagewarden.PermissionDeniedError):
            quiet.cancel(target, tenant="flood")
        with pytest.raises(pagewarden.PermissionDeniedError):
            quiet.list_requests(tenant="flood")
        assert not ops.cancel(target).found
        assert ops.cancel(score.request_id, tenant="flood").found
        assert isinstance(scoring.exception(), pagewarden.RequestCancelledError)
        assert ops.cancel(target, tenant="flood").released_pages == 13
    assert finish(streams[0]).choices[0].finish_reason == pb.FINISH_REASON_CANCELLED
    assert shared.logged("cancelled_by_operator", request_id=target, tenant="ops", owner="flood")


def test_metrics_name_a_bounded_number_of_tenants(shared, as_tenant):
    for tenant in ("team-0", "team-98", "team-99"):
        as_tenant(tenant).complete(**LONG | {"max_tokens": 3})
    wait_until(lambda: shared.logged("request", tenant="team-99"))
    with urlopen(f"http://{shared.wait_for('listening')['metrics_address']}/metrics") as page:
        families = text_string_to_metric_families(page.read().decode())
    samples = [each for family in families for each in family.samples if "tenant" in each.labels]
    assert len({each.labels["tenant"] for each in samples}) == MAX_NAMED_TENANTS + 1
    output = {s.labels["tenant"]: s.value for s in samples if s.labels.get("type") == "output"}
    assert (output["team-0"], output["team-1"], output[OTHERS]) == (3, 0, 6)
    assert "pagewarden_tenant_pages" in {each.name for each in samples}


def test_only_a_tenant_that_hammers_has_its_refusals_held_back():
    now = 0.0
    pacer = RefusalPacer(lambda: now)
    holds = [pacer.hold("flood") for _ in range(1000)]
    assert max(holds[: limits.REFUSAL_BURST]) == pytest.approx(0)
    assert holds[limits.REFUSAL_BURST] == pytest.approx(1 / limits.REFUSALS_PER_SECOND)
    assert (holds[-1], pacer.hold("quiet")) == (limits.MAX_REFUSAL_HOLD_SECONDS, 0)
    pacer.note_answer("flood")
    assert pacer.hold("flood") < limits.MAX_REFUSAL_HOLD_SECONDS
    now += 2 * limits.MAX_REFUSAL_HOLD_SECONDS
    assert pacer.hold("flood") == 0
