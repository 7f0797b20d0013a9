"""Layers with a window, and recurrent ones, in the ledger of a real server."""

import pytest

from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.families import write_family
from tests.support.server import ServerProcess, wait_until
from tests.support.streams import bits, finish, ids

POOLS = {"qwen3_5": "512KiB", "gemma3": "160KiB"}
SAMPLED = {"ignore_eos": True, "seed": 3, "logprobs": 1}


def test_a_gemma_admits_four_times_the_long_requests_that_whole_caches_would(
    launch, switches, tmp_path
):
    shape = {"num_hidden_layers": 6, "head_dim": 16, "max_position_embeddings": 32_768}
    folder = write_tiny_checkpoint(tmp_path, model_type="gemma3_text", sliding_window=1024, **shape)
    whole_cache = 32_000 * 6 * 2 * 2 * 16 * 2  # tokens, layers, keys and values, heads, size, bytes
    server = launch(folder, cache_memory=2 * whole_cache, **switches.server_options).ready()
    client = server.client
    with switches.on("hold_step"):
        streams = [client.generate(prompt_ids=ids(31_000, n), max_tokens=1000) for n in range(12)]
        stats = wait_until(
            lambda: (
                (now := client.cache_stats()).running_requests + now.queued_requests == 12 and now
            )
        )
        for stream in streams:
            stream.close()
    assert stats.running_requests >= 4 * 2
    server.assert_idle()


@pytest.fixture(scope="module", params=POOLS)
def pair(request, tmp_path_factory):
    """A plain server, and one that guesses, in few pages and small steps."""
    folder = tmp_path_factory.mktemp(request.param)
    write_family(folder, request.param, window=20, max_position_embeddings=2048)
    flags = {
        "speculate": 3,
        "step_tokens": 7,
        "overcommit": 8,
        "cache_memory": POOLS[request.param],
    }
    with ServerProcess(folder) as plain, ServerProcess(folder, **flags) as pressed:
        yield plain.ready(), pressed.ready()


def test_a_follow_up_turn_computes_little_more_than_its_new_tokens(pair):
    client, chat = pair[0].client, ids(700)
    for turn in range(3):
        answer = client.complete(prompt_ids=chat, max_tokens=300, **SAMPLED)
        assert not turn or answer.usage.prompt_tokens - answer.usage.cached_tokens <= 40 + 128
        prompt, chat = chat, chat + answer.choices[0].token_ids + ids(40, turn)
    cold = client.complete(prompt_ids=prompt, max_tokens=300, cache_salt="cold", **SAMPLED)
    assert bits(answer) == bits(cold)


def test_guesses_pauses_choices_and_rolls_change_no_bit(pair):
    repeating = {"logit_bias": {5: 9, 6: 8}, "max_tokens": 250, **SAMPLED}  # so guesses are right
    requests = [{"prompt_ids": ids(30 + 17 * n, n), **repeating} for n in range(6)]
    requests[0] |= {"n": 2}
    requests[1] |= {"rolling": {"window": 100}}
    plain, pressed = (server.client for server in pair)
    streams = [pressed.generate(**each, max_queue_time=600) for each in requests]
    assert [bits(finish(each)) for each in streams] == [
        bits(plain.complete(**each)) for each in requests
    ]
    stats = pair[1].assert_idle()
    assert stats.paused_requests
    assert 0 < stats.accepted_drafts < stats.drafted_tokens


def test_continuations_score_as_they_do_alone(pair):
    client, options = pair[0].client, [ids(length, length) for length in (1, 9, 40)]
    together = client.score(prompt_ids=ids(75), continuations=options).scores
    alone = [client.score(prompt_ids=ids(75), continuations=[each]).scores[0] for each in options]
    assert list(together) == alone
