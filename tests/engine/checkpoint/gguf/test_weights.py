"""What a GGUF file's tensors become, against the `gguf` package and transformers."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Element
from safetensors.torch import load_file

from benchmarks.compare.synthetic import random_blocks
from pagewarden_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from pagewarden_engine.checkpoint.stored import Reader
from pagewarden_engine.errors import StartupError
from tests.engine.model.harness import assert_close, our_logits, random_tokens, their_logits
from tests.support.gguf_conversion import merge
from tests.support.gguf_files import GGUF_FAMILIES, convert, write_gguf_family

TYPES = [
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4"),
]
ROWS, COLUMNS, HEAD_DIM = 32, 768, 16


@np.errstate(all="ignore")
def any_finite_blocks(element):
    """Random bytes, so that every bit of a block matters."""
    weights, size = gguf.GGML_QUANT_SIZES[element]
    count = ROWS * COLUMNS // weights
    blocks = np.random.default_rng(0).integers(256, size=(2 * count, size), dtype=np.uint8)
    finite = np.isfinite(gguf.dequantize(blocks, element)).all(axis=1)
    return blocks[finite][:count].reshape(ROWS, -1)


@pytest.mark.parametrize("kind", TYPES)
def test_unpacked_weights_equal_the_gguf_packages(tiny_gguf, tmp_path, kind):
    stored = any_finite_blocks(Element[kind]), Element[kind]
    changes = {"blk.0.attn_v.weight": stored, "blk.0.attn_k.weight": stored}
    found = GgufCheckpoint(tiny_gguf.changed(tensors=changes).write(tmp_path / "a.gguf")).tensors()
    plain = gguf.dequantize(*stored)
    in_halves = plain.reshape(-1, HEAD_DIM // 2, 2, COLUMNS).swapaxes(1, 2).reshape(plain.shape)
    for name, expected in {"v_proj": plain, "k_proj": in_halves}.items():
        tensor = found[f"model.layers.0.self_attn.{name}.weight"]
        for first, end in [(0, ROWS), (3, 21)]:
            weight = tensor.read(Reader(), first, end)
            np.testing.assert_array_equal(weight.floats(), expected[first:end], strict=True)
        assert weight.format == kind or kind.endswith(("F16", "F32"))


@pytest.mark.parametrize("kind", [each.name for each in Element if each.name not in TYPES])
def test_another_type_is_refused_with_its_name_and_the_tensors(tiny_gguf, tmp_path, kind):
    blocks = np.zeros((4, gguf.GGML_QUANT_SIZES[Element[kind]][1]), np.uint8)
    model = tiny_gguf.changed(tensors={"blk.1.ffn_up.weight": (blocks, Element[kind])})
    with pytest.raises(StartupError, match=f'"blk.1.ffn_up.weight" has type {kind}, which is not'):
        GgufCheckpoint(model.write(tmp_path / "a.gguf"))


@pytest.mark.parametrize("family", GGUF_FAMILIES)
def test_logits_match_transformers(tmp_path, family):
    folder, tokens = write_gguf_family(tmp_path, family, window=20), random_tokens(64)
    file = convert(folder).write(tmp_path / "a.gguf")
    assert_close(our_logits(file, tokens), their_logits(folder, tokens))


@pytest.mark.parametrize("family", ["llama3", "qwen2", "qwen3_5"])
def test_queries_keys_and_values_may_be_one_matrix(tmp_path, family):
    folder, tokens = write_gguf_family(tmp_path, family), random_tokens(16)
    model = convert(folder)
    merge(model.tensors, "attn_qkv", "attn_q", "attn_k", "attn_v")
    file = model.write(tmp_path / "a.gguf")
    assert_close(our_logits(file, tokens), their_logits(folder, tokens))


def test_the_first_files_of_qwen3_next_keep_its_fused_inputs(tmp_path):
    folder, tokens = write_gguf_family(tmp_path, "qwen3_next"), random_tokens(16)
    stored, changes = load_file(folder / "model.safetensors"), {}
    for layer in (0, 2):
        fused = stored[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        changes[f"blk.{layer}.ssm_in.weight"] = fused.float().numpy()
        changes |= dict.fromkeys(f"blk.{layer}.attn_{each}.weight" for each in ("qkv", "gate"))
    file = convert(folder).changed(tensors=changes).write(tmp_path / "a.gguf")
    assert_close(our_logits(file, tokens), their_logits(folder, tokens))


def test_value_heads_are_put_in_order_within_a_k_quants_groups(tmp_path):
    sizes = {"linear_num_value_heads": 8, "linear_value_head_dim": 32}
    model, name = convert(write_gguf_family(tmp_path, "qwen3_5", **sizes)), "blk.0.ssm_out.weight"
    blocks = random_blocks(np.random.default_rng(0), Element.Q4_K, 64, 256), Element.Q4_K
    quantized, widened = (
        GgufCheckpoint(model.changed(tensors={name: each}).write(tmp_path / f"{index}.gguf"))
        .tensors()["model.layers.0.linear_attn.out_proj.weight"]
        .read(Reader(), 0, 64)
        for index, each in enumerate([blocks, gguf.dequantize(*blocks)])
    )
    assert quantized.format == "Q4_K"
    np.testing.assert_array_equal(quantized.floats(), widened.values)


@pytest.mark.parametrize(
    ("family", "keys", "tensors"),
    [
        ("qwen3_5", {"block_count": 4, "nextn_predict_layers": 1}, ["blk.3.nextn.eh_proj.weight"]),
        ("gemma4", {}, ["blk.2.attn_k.weight", "blk.3.attn_v.weight", "blk.3.attn_k_norm.weight"]),
    ],
)
def test_tensors_that_the_model_does_not_use_are_left(tmp_path, family, keys, tensors):
    model = convert(write_gguf_family(tmp_path, family))
    keys = {f"{model.metadata['general.architecture']}.{key}": each for key, each in keys.items()}
    more = model.changed(keys, dict.fromkeys(tensors, np.ones((8, 64), np.float32)))
    plain, padded = (
        GgufCheckpoint(each.write(tmp_path / f"{index}.gguf"))
        for index, each in enumerate([model, more])
    )
    assert padded.config == plain.config
    assert padded.tensors().keys() == plain.tensors().keys()


def test_a_dense_granite_4_has_keys_for_mamba_and_heads_for_each_layer(tmp_path):
    folder, tokens = write_gguf_family(tmp_path, "granite"), random_tokens(16)
    keys = {
        "attention.head_count_kv": [2, 2],
        "ssm.state_size": 256,
        "rope.scaling.finetuned": True,
    }
    model = convert(folder).changed({f"granite.{key}": value for key, value in keys.items()})
    file = model.write(tmp_path / "a.gguf")
    assert_close(our_logits(file, tokens), their_logits(folder, tokens))
    hybrid = model.changed({"granite.attention.head_count_kv": [0, 2]})
    with pytest.raises(StartupError, match="every layer's must be above 0"):
        GgufCheckpoint(hybrid.write(tmp_path / "b.gguf"))


def test_the_first_files_of_mixtral_number_their_experts(tmp_path):
    folder, tokens = write_gguf_family(tmp_path, "mixtral"), random_tokens(16)
    model = convert(folder)
    for name in [name for name in model.tensors if "_exps" in name]:
        for index, matrix in enumerate(model.tensors.pop(name)):
            model.tensors[name.replace("_exps", f".{index}")] = matrix
    file = model.write(tmp_path / "a.gguf")
    assert_close(our_logits(file, tokens), their_logits(folder, tokens))
