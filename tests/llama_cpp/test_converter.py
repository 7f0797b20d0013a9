"""Each architecture as llama.cpp's converter writes it, against transformers on the folder."""

import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from pagewarden_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from tests.engine.model.harness import (
    assert_close,
    edit_tensors,
    our_logits,
    random_tokens,
    their_logits,
)
from tests.engine.model.test_published_layouts import TOKENS, swap_in_mxfp4
from tests.support.gguf_files import GGUF_FAMILIES, convert, write_gguf_family
from tests.support.programs import require
from tests.support.server import ServerProcess

# Wide enough for K-quants, in which one scale spans several of a recurrent layer's heads.
WIDE = {"hidden_size": 256, "linear_num_value_heads": 8, "linear_value_head_dim": 32}
MODELS = {family: (family, {}) for family in GGUF_FAMILIES} | {"wide": ("qwen3_5_moe", WIDE)}


def run_converter(source, *folders):
    converter = Path(__file__).with_name("converter.py")
    subprocess.run([sys.executable, converter, source, *folders], check=True)


def add_predicting_layer(folder):
    """The recurrent Qwens are published with one, and the converter insists on it."""
    if "linear_attention" in (folder / "config.json").read_text():
        copied = {
            name.replace("model.layers.1.", "mtp.layers.0."): tensor
            for name, tensor in load_file(folder / "model.safetensors").items()
            if name.startswith("model.layers.1.")
        }
        edit_tensors(folder, copied)


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    """Each model's file, which lies in its folder."""
    root = tmp_path_factory.mktemp("converted")
    folders = [
        write_gguf_family(root / name, family, window=20, **sizes)
        for name, (family, sizes) in MODELS.items()
    ]
    for folder in folders:
        add_predicting_layer(folder)
    run_converter(source, *folders)
    return {folder.name: folder / "plain.gguf" for folder in folders}


@pytest.mark.parametrize("family", GGUF_FAMILIES)
@pytest.mark.parametrize("stem", ["plain", "fused"])
def test_logits_match_transformers(converted, family, stem):
    file, tokens = converted[family].with_stem(stem), random_tokens(64)
    assert_close(our_logits(file, tokens), their_logits(file.parent, tokens))


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_the_stand_in_writes_the_converters_tensors(converted, family):
    predicting = f"blk.{GgufCheckpoint(converted[family]).config.layers}."
    stored = gguf.GGUFReader(converted[family]).tensors
    theirs = {each.name: each.data for each in stored if not each.name.startswith(predicting)}
    ours = convert(converted[family].parent).tensors
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        np.testing.assert_allclose(tensor.squeeze(), theirs[name].squeeze(), 1e-5, err_msg=name)


def test_gpt_oss_keeps_its_experts_in_mxfp4(source, tmp_path):
    expected = swap_in_mxfp4(write_gguf_family(tmp_path, "gpt_oss", window=20))
    run_converter(source, tmp_path)
    tensors = GgufCheckpoint(tmp_path / "plain.gguf").tensors()
    assert tensors["model.layers.1.mlp.experts.3.up_proj.weight"].format == "MXFP4"
    assert_close(our_logits(tmp_path / "plain.gguf", TOKENS), expected)


def test_the_kernels_take_reordered_heads_in_a_k_quant(converted, tmp_path):
    file, tokens = tmp_path / "a.gguf", random_tokens(64)
    command = [require("llama-quantize"), converted["wide"], file, "Q4_K_M"]
    subprocess.run(command, check=True, capture_output=True)
    assert (
        GgufCheckpoint(file).tensors()["model.layers.0.linear_attn.out_proj.weight"].format
        == "Q4_K"
    )
    with ServerProcess(file, max_context=128) as server:
        request = {"prompt_ids": tokens.tolist(), "prompt_logprobs": True, "max_tokens": 1}
        scored = server.ready().client.complete(**request).prompt_logprobs[-63:]
    # The reference widens the same weights. Rounding costs about 0.1, and a wrong order 2.
    expected = our_logits(file, tokens).log_softmax(-1)[range(63), tokens[1:]].numpy()
    assert np.median(np.abs([each.logprob for each in scored] - expected)) < 0.3
