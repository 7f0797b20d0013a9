"""Each family through the real server, against transformers."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import TOKENIZER_SIZE
from tests.support.families import FAMILIES, write_family
from tests.support.server import refusal_to_start

CONTEXT, WINDOW, OUTPUT = 2048, 150, 48


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_match_transformers(launch, tmp_path, family):
    folder = write_family(tmp_path, family, window=WINDOW, max_position_embeddings=CONTEXT)
    server = launch(folder, attention="cpu", cache_pages=256)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    client = server.ready().client

    # From the start, across the window's edge, and up to the last position.
    for length in (3, WINDOW - OUTPUT // 2, CONTEXT - OUTPUT):
        prompt = np.random.default_rng(length).integers(3, TOKENIZER_SIZE, size=length).tolist()
        [choice] = client.complete(
            prompt_ids=prompt, max_tokens=OUTPUT, ignore_eos=True, seed=0, logprobs=0
        ).choices
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + choice.token_ids])).logits[0, length - 1 : -1]
        expected = logits.log_softmax(-1)[range(OUTPUT), choice.token_ids]
        difference = torch.tensor([each.logprob for each in choice.logprobs]) - expected
        print(f"{family} after {length} tokens: {difference.abs().mean():.5f}")
        assert difference.abs().mean() <= 0.01


def test_a_missing_tokenizer_is_one_line(tmp_path):
    (write_family(tmp_path, "llama2") / "tokenizer.json").unlink()
    line = refusal_to_start(f"--model={tmp_path}")
    assert "tokenizer.json is missing" in line
    assert "tokenizer.model" in line


def test_a_truncated_shard_is_one_line(tmp_path):
    shard = max(write_family(tmp_path, "mixtral").glob("model-*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert f"{shard.name} is truncated" in refusal_to_start(f"--model={tmp_path}", "--device=cpu")
