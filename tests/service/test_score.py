"""Score. The window is 512 tokens, in pages of 16."""

import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM

import pagewarden
from tests.support.server import wait_until
from tests.support.streams import ids

CONTINUATIONS = [ids(1, 1), ids(3, 2), ids(16, 3), ids(150, 4)]


@pytest.mark.parametrize("length", [1, 16, 17, 300])
def test_scores_match_transformers(client, tiny_model, length):
    context = ids(length, 21)
    response = client.score(prompt_ids=context, continuations=CONTINUATIONS)
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    for score, tokens in zip(response.scores, CONTINUATIONS, strict=True):
        with torch.no_grad():
            rows = model(torch.tensor([context + tokens])).logits[0, length - 1 : -1]
        expected = rows.log_softmax(-1)[range(len(tokens)), tokens].sum().item()
        assert score.logprob == pytest.approx(expected, abs=0.02 * math.sqrt(len(tokens)))
        assert score.token_count == len(tokens)
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (length, 170)


def test_an_answer_scores_as_it_was_generated_and_its_context_comes_from_the_cache(client):
    context = {"chat": [{"role": "user", "content": "Hello " * 20}], "cache_salt": "scores"}
    options = {"max_tokens": 20, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    [answer] = client.complete(**context, **options).choices
    spoiled = [*answer.token_ids[:-1], answer.token_ids[-1] ^ 1]
    response = client.score(**context, continuations=[answer.token_ids, spoiled])
    assert response.scores[0].logprob == math.fsum(entry.logprob for entry in answer.logprobs)
    assert [score.is_greedy for score in response.scores] == [True, False]
    assert response.usage.cached_tokens == (answer.usage.prompt_tokens - 1) // 16 * 16 > 0

    alone = client.score(**context | {"cache_salt": "cold"}, continuations=[spoiled])
    assert (alone.scores[0], alone.usage.cached_tokens) == (response.scores[1], 0)


def test_it_reserves_the_context_once_waits_its_turn_and_survives_a_kill(faulty, switches):
    client, request = faulty.client, {"prompt_ids": ids(200), "continuations": CONTINUATIONS}
    undisturbed = client.score(**request, cache_salt="other").scores
    with ThreadPoolExecutor() as threads:
        with switches.on("hold_step"):
            scoring = threads.submit(client.score, **request)
            stats = wait_until(lambda: (now := client.cache_stats()).running_requests and now)
            assert stats.used_pages + stats.reserved_pages == 12 + 1 + 1 + 2 + 10
            with pytest.raises(pagewarden.CacheBusyError, match="max_queue_time is zero"):
                client.score(**request, max_queue_time=0)
            with pytest.raises(pagewarden.DeadlineExceededError):
                client.score("Hi", ["!"], timeout=0.05)
            os.kill(faulty.worker_pid, signal.SIGKILL)
        assert scoring.result().scores == undisturbed


def test_a_drain_lets_it_finish_and_refuses_one_that_waits(client, launch, switches):
    request = {"prompt_ids": ids(200), "continuations": CONTINUATIONS}
    server = launch(cache_pages=32, **switches.server_options).ready()
    with ThreadPoolExecutor() as threads:
        with switches.on("hold_step"):
            running = threads.submit(server.client.score, **request)
            wait_until(lambda: server.client.cache_stats().running_requests)
            waiting = threads.submit(server.client.score, **request, max_queue_time=600)
            wait_until(lambda: server.client.cache_stats().queued_requests)
            server.terminate()
            assert isinstance(waiting.exception(), pagewarden.DrainingError)
        assert running.result().scores == client.score(**request).scores
    assert server.process.wait(60) == 0


def test_what_can_never_fit_is_refused(client):
    assert client.score(prompt_ids=ids(511), continuations=[[5]]).scores
    with pytest.raises(pagewarden.PromptTooLongError, match=r"continuations\[1\]") as raised:
        client.score(prompt_ids=ids(511), continuations=[[5], [5, 6]])
    assert raised.value.prompt_tokens == 513
    with pytest.raises(pagewarden.ExceedsCacheCapacityError, match="fewer or shorter"):
        client.score(prompt_ids=[5], continuations=[ids(500)] * 9)


@pytest.mark.parametrize(
    ("continuations", "path"),
    [
        ([], "continuations"),
        (["a"] * 65, "continuations"),
        (["a" * 2**20] * 3, "continuations"),
        (["a", ""], "continuations[1].text"),
        ([[]], "continuations[0].ids.ids"),
        ([[320]], "continuations[0].ids.ids"),
    ],
)
def test_bad_continuations_are_refused_by_name(client, continuations, path):
    with pytest.raises(pagewarden.InvalidRequestError) as raised:
        client.score("Hi", continuations)
    assert list(raised.value.violations) == [path]
