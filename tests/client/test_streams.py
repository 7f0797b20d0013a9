"""How a stream ends. The server here stays silent for as long as a test needs."""

import asyncio
import json
import pickle
import subprocess
import sys
import threading

import pytest

import pagewarden
from pagewarden.v1 import inference_pb2 as pb
from tests.client.scripted import PATIENCE, piece


@pytest.fixture
def held(scripted):
    scripted.messages = [piece("a")]
    scripted.hold = True
    return scripted


def test_close_cancels_and_ends_the_iteration(held, connect):
    stream = connect(held.address).generate("Hi")
    next(stream)
    stream.close()
    assert held.hung_up.wait(PATIENCE)
    assert list(stream) == []


def test_leaving_the_with_cancels(held, connect):
    with connect(held.address).generate("Hi") as stream:
        next(stream)
        assert not held.hung_up.is_set()
    assert held.hung_up.wait(PATIENCE)


def test_breaking_out_cancels(held):
    with pagewarden.Client(held.address) as client:
        for _ in client.generate("Hi"):
            break
        assert held.hung_up.wait(PATIENCE)


def test_breaking_out_of_async_for_cancels(held):
    async def scenario():
        async with pagewarden.AsyncClient(held.address) as client:
            async for _ in client.generate("Hi"):
                break
            assert await asyncio.to_thread(held.hung_up.wait, PATIENCE)

    asyncio.run(scenario())


def test_closing_the_client_fails_its_streams(held, connect):
    client = connect(held.address)
    stream = client.generate("Hi")
    next(stream)
    client.close()
    with pytest.raises(pagewarden.TransportError):
        next(stream)


def test_another_thread_can_close_a_waiting_stream(held):
    with pagewarden.Client(held.address) as client:
        stream = client.generate("Hi")
        next(stream)
        threading.Timer(0.05, stream.close).start()
        assert list(stream) == []


def test_another_task_can_close_a_waiting_stream(held):
    async def scenario():
        async with pagewarden.AsyncClient(held.address) as client:
            stream = client.generate("Hi")
            await anext(stream)
            asyncio.get_running_loop().call_later(0.05, stream.close)
            assert [message async for message in stream] == []

    asyncio.run(scenario())


def test_cancelling_the_reader_cancels_the_request(held):
    async def scenario():
        async with pagewarden.AsyncClient(held.address) as client:
            stream = client.generate("Hi")
            await anext(stream)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.05):
                    await anext(stream)
            assert await asyncio.to_thread(held.hung_up.wait, PATIENCE)
            with pytest.raises(pagewarden.TransportError):  # a cut answer must not look whole
                await anext(stream)

    asyncio.run(scenario())


def test_a_program_exits_though_a_frozen_thread_holds_its_streams_lock(held):
    program = f"""
import threading, pagewarden
def cycle(): pass  # so that the globals are left to the garbage collector
stream = pagewarden.Client({held.address!r}).generate("Hi")
next(stream)
threading.Thread(target=stream._call._state.condition.acquire).start()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr) == (0, b"")
    assert held.hung_up.wait(PATIENCE)


def test_a_late_reader_misses_nothing(scripted):
    scripted.messages = [piece(str(number)) for number in range(50)]

    async def scenario():
        async with pagewarden.AsyncClient(scripted.address) as client:
            stream = client.generate("Hi")
            await asyncio.sleep(0.2)
            return [await asyncio.sleep(0.002, message) async for message in stream]

    assert asyncio.run(scenario()) == scripted.messages


def test_complete_sorts_out_interleaved_choices(scripted, connect):
    scripted.messages = [
        piece("b", 1, token_ids=[3]),
        piece("a", 0, token_ids=[1, 2]),
        piece("B", 1, token_ids=[4], last=True, seed=9),
        piece("A", 0, last=True, seed=9),
    ]
    completion = connect(scripted.address).complete("Hi", n=2)
    found = [(each.index, each.text, each.token_ids, each.seed) for each in completion.choices]
    assert found == [(0, "aA", [1, 2], 9), (1, "bB", [3, 4], 9)]
    assert completion.text == "aA"


def test_a_completion_reads_as_a_whole(scripted, connect):
    cut = {"finish_reason": "FINISH_REASON_LENGTH", "length_limit": "LENGTH_LIMIT_MAX_TOKENS"}
    scripted.messages = [
        pb.GenerateResponse(index=0, usage={"prompt_tokens": 7, "completion_tokens": 2}, **cut),
        pb.GenerateResponse(index=1, usage={"prompt_tokens": 7, "completion_tokens": 3}),
    ]
    scripted.messages[1].finish_reason = 99  # from a newer server
    completion = pickle.loads(pickle.dumps(connect(scripted.address).complete("Hi", n=2)))
    assert completion.usage == pb.Usage(prompt_tokens=7, completion_tokens=5)
    assert completion.choices[0].usage.completion_tokens == 2

    reason = completion.finish_reason
    assert f"{reason}" == str(reason) == pb.FinishReason.Name(reason) == "FINISH_REASON_LENGTH"
    assert "length_limit=LENGTH_LIMIT_MAX_TOKENS" in repr(completion)
    assert str(completion.choices[1].finish_reason) == "99"
    assert reason == pagewarden.FinishReason.FINISH_REASON_LENGTH
    assert ({2: "found"}[reason], json.dumps(reason)) == ("found", "2")
    assert pb.GenerateResponse(finish_reason=reason).finish_reason == 2


def test_the_longest_detokenize_of_long_tokens_is_received(scripted, connect):
    assert len(connect(scripted.address).detokenize([1] * 2**18)) == 80 * 2**18
