"""Quantized safetensors through the real server, against transformers on the same weights."""

import shutil

import numpy as np
import pytest
import torch

from tests.engine.model.harness import edit_tensors
from tests.support.checkpoints import TOKENIZER_SIZE
from tests.support.quantized_folders import copy_folder, float32_model
from tests.support.server import refusal_to_start

OUTPUT = 32


def with_tokenizer(name, tiny_model, folder):
    shutil.copytree(tiny_model, folder)
    return copy_folder(name, folder)


@pytest.mark.parametrize("name", ["gptq-act-order", "fp8-tensor-static"])
def test_log_probabilities_match_transformers(launch, tiny_model, tmp_path, name):
    server = launch(with_tokenizer(name, tiny_model, tmp_path / name), attention="cpu")
    oracle = float32_model(name, tmp_path / "oracle")
    prompt = np.random.default_rng(0).integers(3, TOKENIZER_SIZE, size=40).tolist()
    client = server.ready().client
    [choice] = client.complete(
        prompt_ids=prompt, max_tokens=OUTPUT, ignore_eos=True, seed=0, logprobs=0
    ).choices
    with torch.no_grad():
        logits = oracle(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1]
    expected = logits.log_softmax(-1)[range(OUTPUT), choice.token_ids]
    difference = torch.tensor([each.logprob for each in choice.logprobs]) - expected
    assert difference.abs().mean() <= 0.05


def test_a_damaged_matrix_is_one_line(tiny_model, tmp_path):
    folder = with_tokenizer("gptq-act-order", tiny_model, tmp_path / "model")
    edit_tensors(folder, {"model.layers.0.mlp.up_proj.g_idx": torch.full((64,), 2**30).int()})
    assert "up_proj.g_idx" in refusal_to_start(f"--model={folder}", "--device=cpu")
