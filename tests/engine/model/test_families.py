"""Each family's arithmetic, defaults and file layouts, against transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Gemma3Config,
    Gemma3ForConditionalGeneration,
)

from pagewarden_engine.checkpoint.config import read_model_config
from pagewarden_engine.errors import StartupError
from tests.engine.model.harness import (
    assert_close,
    edit_config,
    edit_tensors,
    our_logits,
    random_tokens,
    their_logits,
)
from tests.support.checkpoints import randomize
from tests.support.families import FAMILIES, write_family

TOKENS = random_tokens(60)


def assert_matches(folder):
    assert_close(our_logits(folder, TOKENS), their_logits(folder, TOKENS))


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *((family, {}) for family in FAMILIES),
        ("mistral", {"sliding_window": None, "head_dim": 24}),
        ("qwen2", {"use_sliding_window": False}),
        ("qwen3", {"attention_bias": True}),
        ("qwen3_moe", {"norm_topk_prob": True, "use_sliding_window": True, "sliding_window": 9}),
        ("qwen3_moe", {"mlp_only_layers": [], "decoder_sparse_step": 2}),
        ("gemma3", {"attention_bias": True, "tie_word_embeddings": True}),
    ],
    ids=str,
)
def test_logits_match(tmp_path, family, variant):
    assert_matches(write_family(tmp_path, family, window=20, **variant))


OLD_ROPE = {"rope_parameters": None, "layer_types": None, "rope_theta": 5e4}


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("mixtral", OLD_ROPE),
        ("qwen2", OLD_ROPE | {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen3_moe", OLD_ROPE | {"num_local_experts": None, "num_experts": 10}),
        (
            "gemma3",
            OLD_ROPE
            | {
                "rope_local_base_freq": 500.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 2,
            },
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_configs_as_transformers_4_wrote_them(tmp_path, family, changes):
    edit_config(write_family(tmp_path, family, window=20), **changes)
    assert_matches(tmp_path)


@pytest.mark.parametrize(
    "model_type",
    ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", "gemma3_text", "gemma3"],
)
def test_a_field_that_is_left_out_has_the_default_of_transformers(tmp_path, model_type):
    spelled_out = AutoConfig.for_model(model_type)
    spelled_out.to_json_file(tmp_path / "config.json", use_diff=False)
    expected = read_model_config(tmp_path)

    sizes = ["vocab_size", "hidden_size", "intermediate_size"]
    sizes += ["num_hidden_layers", "num_attention_heads", "eos_token_id"]
    given = {name: getattr(spelled_out.get_text_config(), name) for name in sizes}
    if model_type.startswith("gemma"):
        given = {"eos_token_id": 1}
    (tmp_path / "config.json").write_text(json.dumps(given | {"model_type": model_type}))
    assert read_model_config(tmp_path) == expected


@pytest.mark.parametrize(
    ("family", "one_matrix"),
    [
        ("mixtral", "model.layers.1.block_sparse_moe.experts.3.w3.weight"),
        ("qwen3_moe", "model.layers.1.mlp.experts.3.up_proj.weight"),
    ],
)
def test_experts_may_be_stored_apart_or_stacked(tmp_path, family, one_matrix):
    weights = write_family(tmp_path, family, max_shard_size=None) / "model.safetensors"
    assert one_matrix in load_file(weights)
    expected = our_logits(tmp_path, TOKENS)
    in_memory = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    stacked = {name: tensor.clone() for name, tensor in in_memory.items()}
    assert "model.layers.1.mlp.experts.gate_up_proj" in stacked

    edit_tensors(tmp_path, {one_matrix: None})
    with pytest.raises(StartupError, match=r"lacks the tensor .*layers\.1\.mlp\.experts\.3\.up_"):
        our_logits(tmp_path, TOKENS)
    save_file(stacked, weights)
    assert torch.equal(our_logits(tmp_path, TOKENS), expected)


@torch.no_grad()
def test_the_text_part_of_a_multimodal_gemma(tmp_path):
    text = AutoConfig.from_pretrained(write_family(tmp_path, "gemma3", window=20))
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 8, "patch_size": 4}
    config = Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model = Gemma3ForConditionalGeneration(config).float().eval()
    randomize(model, seed=0)
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor(TOKENS[None]).long()).logits[0]
    assert_close(our_logits(tmp_path, TOKENS), expected)

    # The text part's names as the hub has them, and as transformers has them in memory.
    tensors = {name: each for name, each in model.state_dict().items() if "lm_head" not in name}
    for prefix in ("language_model.model.", "model.language_model."):
        renamed = {n.replace("model.language_model.", prefix): t for n, t in tensors.items()}
        save_file(renamed, tmp_path / "model.safetensors")
        assert_close(our_logits(tmp_path, TOKENS), expected)
