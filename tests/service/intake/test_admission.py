"""Queueing, refusals and cancellation in every state. The pool is 32 pages of 16."""

import grpc
import pytest

import pagewarden
from pagewarden import FinishReason
from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.server import wait_until
from tests.support.streams import finish, ids

CANCELLED = FinishReason.FINISH_REASON_CANCELLED
WHOLE_POOL = {"prompt_ids": ids(12), "max_tokens": 500, "ignore_eos": True}
SMALL = {"prompt": "Hi", "max_tokens": 4, "ignore_eos": True}


@pytest.fixture
def client(faulty, switches):
    with switches.on("slow"):
        yield faulty.client


@pytest.fixture
def hog(client):
    with client.generate(**WHOLE_POOL, request_id="hog") as stream:
        next(stream)
        yield stream


def enqueue(client, **options):
    before = client.cache_stats().queued_requests
    stream = client.generate(**SMALL | options)
    wait_until(lambda: client.cache_stats().queued_requests > before)
    return stream


def test_admission_reserves_the_whole_need(client, hog):
    stats = client.cache_stats()
    assert stats.used_pages + stats.reserved_pages == 32
    assert stats.free_pages + stats.cached_pages + stats.used_pages == 32
    assert (stats.running_requests, stats.page_size) == (1, 16)
    assert client.health()  # full is healthy


def test_a_request_too_big_for_the_pool_does_not_queue(client, hog):
    with pytest.raises(pagewarden.ExceedsCacheCapacityError, match="because n is 2") as raised:
        client.complete(prompt_ids=ids(33), n=2, max_tokens=240)
    assert (raised.value.required_pages, raised.value.max_tokens_that_fit) == (34, 239)
    with pytest.raises(pagewarden.ExceedsCacheCapacityError) as raised:
        client.complete(prompt_ids=ids(300), negative_ids=ids(300), guidance_scale=2, min_tokens=5)
    assert raised.value.max_tokens_that_fit == 0


@pytest.mark.parametrize(("wait", "cause"), [(0, "no_wait"), (0.05, "queue_timeout")])
def test_a_full_cache_is_a_typed_retryable_refusal(client, hog, wait, cause):
    with pytest.raises(pagewarden.CacheBusyError) as raised:
        client.complete(**SMALL, max_queue_time=wait)
    error = raised.value
    assert (error.cause, error.required_pages, error.available_pages) == (cause, 1, 0)
    assert error.retry_after > 0


def test_a_request_that_cannot_start_by_its_deadline_is_refused_at_once(launch, switches):
    with switches.on("slow"):  # from its first step, which could otherwise be its fastest
        client = launch(cache_pages=32, **switches.server_options).ready().client
        with client.generate(**WHOLE_POOL) as hog:
            next(hog)
            with pytest.raises(pagewarden.CacheBusyError) as raised:
                client.complete(**SMALL, timeout=10)
            assert raised.value.cause == "would_be_late"
            assert raised.value.retry_after > 10
            enqueue(client, timeout=3000).close()


def test_a_higher_priority_starts_first(client, hog):
    low = enqueue(client, **WHOLE_POOL | {"prompt": None})
    high = enqueue(client, **WHOLE_POOL | {"prompt": None}, priority=100)
    hog.close()
    with low, high:
        assert next(high).token_ids
        assert client.cancel(low.request_id).released_pages == 0


def test_a_quote_gives_the_cost_and_the_wait_and_runs_nothing(client):
    request = {"prompt_ids": ids(40, 150), "n": 2, "max_tokens": 10}
    before = client.cache_stats()
    cold = client.quote(**request)
    assert client.cache_stats() == before
    assert (cold.prompt_tokens, cold.max_tokens, cold.required_pages) == (40, 10, 2 + 2 * 2)
    assert (cold.hit_pages, cold.fits_now, cold.estimated_wait.ToNanoseconds()) == (0, True, 0)
    client.complete(**request)
    assert client.quote(**request).hit_pages == 2
    assert client.quote(prompt_ids=ids(12), n=2).max_tokens == 244

    with client.generate(**WHOLE_POOL) as hog:
        next(hog)
        busy = client.quote(**request)
        assert not busy.fits_now
        assert busy.estimated_wait.ToNanoseconds() > 0
    with pytest.raises(pagewarden.ExceedsCacheCapacityError):
        client.quote(prompt_ids=ids(12), n=2, max_tokens=245)
    with pytest.raises(pagewarden.InvalidRequestError, match="top_p"):
        client.quote("Hi", top_p=2)


def test_requests_waiting_to_be_tokenized_are_bounded(faulty, client, switches):
    with switches.on("hold_encode_prompt"):
        streams = [client.generate("x" * 2**21) for _ in range(9)]  # the bound is 16 MiB
        refused = faulty.wait_for("request", cause="queue_full", required_pages=0)["request_id"]
        for stream in streams:
            if stream.request_id == refused:
                with pytest.raises(pagewarden.CacheBusyError, match="tokenized"):
                    list(stream)
            stream.close()
        assert client.complete(prompt_ids=ids(3), max_tokens=1).choices


def test_the_queue_is_bounded_and_served_when_pages_return(client, hog):
    waiting = [enqueue(client), enqueue(client)]
    with pytest.raises(pagewarden.CacheBusyError) as raised:
        client.complete(**SMALL)
    assert raised.value.cause == "queue_full"
    hog.close()
    for stream in waiting:
        [choice] = finish(stream).choices
        assert len(choice.token_ids) == 4
        assert choice.usage.queue_time.ToNanoseconds() > 0


def test_a_stock_client_can_retry_a_refusal(faulty, hog):
    """gRPC retries only if no headers came, and waits as long as the pushback trailer says."""
    policy = (
        '{"methodConfig": [{"name": [{}], "retryPolicy": {"maxAttempts": 2, "initialBackoff": '
        '"900s", "maxBackoff": "900s", "backoffMultiplier": 1, '
        '"retryableStatusCodes": ["RESOURCE_EXHAUSTED"]}}]}'
    )
    request = pb.GenerateRequest(**SMALL, request_id="retried", max_queue_time={"nanos": 10**7})
    with grpc.insecure_channel(faulty.address, [("grpc.service_config", policy)]) as channel:
        call = InferenceServiceStub(channel).Generate(request, timeout=60)
        faulty.wait_for("request", request_id="retried", outcome="CACHE_BUSY")
        hog.close()
        assert sum(len(message.token_ids) for message in call) == 4


def test_a_live_id_is_refused_and_is_free_again_after_cancel(client, hog):
    with pytest.raises(pagewarden.DuplicateRequestIdError):
        client.complete(**SMALL, request_id="hog")
    assert not client.cancel("ho").found
    assert client.cancel("hog").found
    assert client.complete(**SMALL, request_id="hog", max_queue_time=0).choices[0].token_ids


def test_cancel_while_decoding_replies_once_the_pages_are_back(client, hog):
    reply = client.cancel("hog")
    stats = client.cache_stats()
    assert (reply.found, reply.released_pages, reply.replica_id) == (True, 32, stats.replica_id)
    assert stats.used_pages == stats.reserved_pages == stats.running_requests == 0
    assert list(hog)[-1].finish_reason == CANCELLED
    again = client.cancel("hog")
    assert (again.found, again.released_pages) == (False, 0)


def test_cancel_does_not_count_pages_that_others_hold(client):
    request = {"prompt_ids": ids(65, 40), "max_tokens": 143, "ignore_eos": True}  # 13 pages
    with client.generate(**request) as first:
        next(first)
        with client.generate(**request) as second:
            next(second)
            assert client.cancel(second.request_id).released_pages == 13 - 4


def test_cancel_in_the_queue_sends_just_the_last_messages(client, hog):
    stream = enqueue(client, n=2)
    reply = client.cancel(stream.request_id)
    assert (reply.found, reply.released_pages) == (True, 0)
    messages = [(each.index, each.finish_reason, len(each.token_ids)) for each in stream]
    assert messages == [(0, CANCELLED, 0), (1, CANCELLED, 0)]


def test_tokenizing_holds_no_pages_blocks_nobody_and_can_be_cancelled(client, switches):
    with switches.on("hold_encode_prompt"):
        streams = [client.generate("word " * 400_000) for _ in range(4)]
        assert client.health()
        assert client.complete(chat=[{"role": "user", "content": "Hi"}], max_tokens=2).choices
        assert client.cache_stats().reserved_pages == 0
        for stream in streams:
            wait_until(lambda stream=stream: client.cancel(stream.request_id).found)
            assert [message.finish_reason for message in stream] == [CANCELLED]


def test_cancel_in_prefill_keeps_the_finished_pages_for_a_retry(faulty, client, switches):
    request = {"prompt_ids": ids(400, 77), "max_tokens": 1}
    with switches.on("hold_step"):
        stream = client.generate(**request)
        wait_until(lambda: client.cache_stats().used_pages)
        stream.close()
        faulty.wait_for("request", request_id=stream.request_id)
    wait_until(lambda: not client.cache_stats().running_requests)
    assert client.complete(**request).choices[0].usage.cached_tokens == 32  # exactly one step


@pytest.mark.parametrize("how", ["close", "deadline"])
@pytest.mark.parametrize("state", ["queued", "prefill", "decode"])
def test_a_closed_stream_and_a_deadline_cancel_in_every_state(faulty, client, state, how):
    # The blocker might stop at any token, so a deadline behind it is not refused as hopeless.
    blocker = client.generate(**WHOLE_POOL, stop="\0never") if state == "queued" else None
    if blocker:
        next(blocker)
    length = 496 if state == "prefill" else 5
    stream = client.generate(
        prompt_ids=ids(length),
        cache_salt=how,
        ignore_eos=True,
        timeout=0.5 if how == "deadline" else None,
    )
    if how == "deadline":
        with pytest.raises(pagewarden.DeadlineExceededError):
            list(stream)
    else:
        wanted = "queued_requests" if blocker else "running_requests"
        wait_until(lambda: getattr(client.cache_stats(), wanted))
        stream.close()

    faulty.wait_for("request", request_id=stream.request_id, outcome="closed")
    assert client.cache_stats().queued_requests == 0
    wait_until(lambda: client.cache_stats().running_requests == bool(blocker), seconds=10)
    if blocker:
        blocker.close()
