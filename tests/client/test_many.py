"""`complete_many` and its asynchronous twin, against a real server."""

import asyncio
import contextlib
import itertools
import signal
import subprocess
import sys

import pytest

import pagewarden
from tests.client.scripted import PATIENCE
from tests.support.server import wait_until

ENDLESS = {"prompt": "Hi", "max_tokens": 1_000_000, "ignore_eos": True, "rolling": {"window": 32}}


def short(tokens):
    return {"prompt": "Hi", "max_tokens": tokens, "ignore_eos": True}


@pytest.fixture(params=["sync", "async"])
def many(request, server):
    """Either function, as a blocking generator."""

    def blocking(requests, **keywords):
        return pagewarden.complete_many(server.client, requests, **keywords)

    def through_a_loop(requests, **keywords):
        async def step(outcomes):
            return await anext(outcomes, None)

        with asyncio.Runner() as runner:
            client = pagewarden.AsyncClient(server.address)
            outcomes = pagewarden.complete_many_async(client, requests, **keywords)
            try:
                yield from iter(lambda: runner.run(step(outcomes)), None)
            finally:
                runner.run(step_out(outcomes))
                server.assert_idle()  # before the client closes, which would cancel them too
                runner.run(client.close())

    async def step_out(outcomes):
        await outcomes.aclose()

    yield blocking if request.param == "sync" else through_a_loop
    server.assert_idle()


def test_answers_and_errors_come_in_order(many):
    requests = [short(40), short(0), short(2), short(1) | {"seed": -1}, short(3)]
    first, refused, second, unsendable, third = many(requests, concurrency=3)
    assert [each.usage.completion_tokens for each in (first, second, third)] == [40, 2, 3]
    assert list(refused.violations) == ["max_tokens"]
    assert list(unsendable.violations) == ["sampling.seed"]


def test_it_goes_on_past_a_slow_request_but_not_without_bound(many, server):
    taken = []

    def requests():
        yield ENDLESS | {"request_id": "slow"}
        for number in itertools.count(1):
            taken.append(number)
            if number == 11:  # the last that there is room for
                assert server.client.cancel("slow").found
            yield short(1)

    with contextlib.closing(many(requests(), concurrency=2, max_held=10)) as outcomes:
        assert next(outcomes).finish_reason == pagewarden.FinishReason.FINISH_REASON_CANCELLED
        assert len(taken) == 11


def test_no_more_run_than_it_is_told_and_stopping_cancels_them(many, server):
    taken = []

    def requests():
        for request in itertools.chain([short(1)], itertools.repeat(ENDLESS)):
            taken.append(request)
            yield request

    outcomes = many(requests(), concurrency=3)
    next(outcomes)
    wait_until(lambda: server.client.cache_stats().running_requests)
    assert len(taken) <= 4
    outcomes.close()
    server.assert_idle()


def test_an_exception_waits_its_turn(many):
    def requests():
        yield short(20)
        raise OSError("the source failed")

    for source, kind in [(requests(), OSError), ([short(20), {"promt": "Hi"}], TypeError)]:
        outcomes = many(source)
        assert next(outcomes).usage.completion_tokens == 20
        with pytest.raises(kind):
            next(outcomes)


@pytest.mark.parametrize(
    ("requests", "keywords", "kind"),
    [("Hi", {}, TypeError), (short(1), {}, TypeError), ([], {"concurrency": 0}, ValueError)],
)
def test_a_wrong_argument(many, requests, keywords, kind):
    with pytest.raises(kind):
        list(many(requests, **keywords))


def test_an_asynchronous_source_of_prompts(server):
    async def prompts():
        for words in (400, 390):
            yield "a " * words

    async def lengths():
        async with pagewarden.AsyncClient(server.address) as client:
            outcomes = pagewarden.complete_many_async(client, prompts())
            return [each.usage.prompt_tokens async for each in outcomes]

    assert asyncio.run(lengths()) == [len(server.client.tokenize("a " * n)) for n in (400, 390)]


def test_ctrl_c_outside_the_generator_still_ends_the_program(server):
    program = f"""if True:
        import pagewarden, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = pagewarden.Client({server.address!r})
        outcomes = pagewarden.complete_many(client, [{short(1)}, {ENDLESS}, {ENDLESS}])
        next(outcomes)
        signal.raise_signal(signal.SIGINT)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=PATIENCE)
    assert done.returncode == -signal.SIGINT, done.stderr
    server.assert_idle()
