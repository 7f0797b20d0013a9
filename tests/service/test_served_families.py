"""Each family through the real server, against transformers."""

import os
import signal

import numpy as np
import pytest
import torch

from tests.support.checkpoints import TOKENIZER_SIZE
from tests.support.families import FAMILIES, load_oracle, write_family
from tests.support.server import refusal_to_start, wait_until
from tests.support.streams import bits, finish, ids

CONTEXT, WINDOW, OUTPUT = 2048, 150, 48
SAMPLED = {"max_tokens": OUTPUT, "ignore_eos": True, "seed": 0, "logprobs": 0}
# Between them they have every operation, and every kind of cache.
DISTURBED = {
    *("qwen3_5", "qwen3_5_moe", "qwen3_next", "gemma4", "gemma4_moe"),
    *("gpt_oss", "phi3", "ministral3", "gemma2"),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_match_transformers(launch, switches, tmp_path, family):
    folder = write_family(tmp_path, family, window=WINDOW, max_position_embeddings=CONTEXT)
    server = launch(folder, attention="cpu", cache_memory="16MiB", **switches.server_options)
    oracle = load_oracle(folder)
    client = server.ready().client

    # From the start, across the window's edge, and up to the last position.
    for length in (3, WINDOW - OUTPUT // 2, CONTEXT - OUTPUT):
        prompt = np.random.default_rng(length).integers(3, TOKENIZER_SIZE, size=length).tolist()
        completion = client.complete(prompt_ids=prompt, **SAMPLED)
        [choice] = completion.choices
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + choice.token_ids])).logits[0, length - 1 : -1]
        expected = logits.log_softmax(-1)[range(OUTPUT), choice.token_ids]
        difference = torch.tensor([each.logprob for each in choice.logprobs]) - expected
        print(f"{family} after {length} tokens: {difference.abs().mean():.5f}")
        assert difference.abs().mean() <= 0.01

    if family in DISTURBED:
        assert_same_bits_when_disturbed(server, switches, prompt, bits(completion))
    server.assert_idle()


def assert_same_bits_when_disturbed(server, switches, prompt, expected):
    """From the cache, and then in other chunks beside a stream, across the worker's death."""
    client = server.client
    again = client.complete(prompt_ids=prompt, **SAMPLED)
    assert again.usage.cached_tokens >= len(prompt) - 256
    assert bits(again) == expected

    short = {"prompt_ids": ids(WINDOW + 20), **SAMPLED}
    undisturbed = bits(client.complete(**short))
    with switches.on("slow"):
        stream = client.generate(**short)
        first = next(stream)
        beside = client.generate(prompt_ids=prompt, **SAMPLED, cache_salt="cold")
        wait_until(lambda: client.cache_stats().running_requests == 2)
        os.kill(server.worker_pid, signal.SIGKILL)
        assert server.wait_for("worker_lost")["running"] == 2
    assert bits(finish(stream, first)) == undisturbed
    assert bits(finish(beside)) == expected


def test_a_missing_tokenizer_is_one_line(tmp_path):
    (write_family(tmp_path, "llama2") / "tokenizer.json").unlink()
    line = refusal_to_start(f"--model={tmp_path}")
    assert "tokenizer.json is missing" in line
    assert "tokenizer.model" in line


def test_a_truncated_shard_is_one_line(tmp_path):
    shard = max(write_family(tmp_path, "mixtral").glob("model-*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard.name} is truncated" in refusal_to_start(f"--model={tmp_path}", "--device=cpu")
