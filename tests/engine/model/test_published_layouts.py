"""Checkpoints as their makers publish them: multimodal, with spare tensors, or quantized."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from pagewarden_engine.checkpoint.folder import FolderCheckpoint
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model import weights
from tests.engine.model.harness import (
    assert_close,
    edit_config,
    edit_tensors,
    our_logits,
    random_tokens,
    their_logits,
)
from tests.support.checkpoints import randomize
from tests.support.families import write_family

TOKENS = random_tokens(40).clip(11)  # 10 stands for an image in mistral3
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 4}
ONE_HEAD = VISION | {"num_attention_heads": 1, "image_size": 8}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 64}
AUDIO = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "output_proj_dims": 8}
UNIFIED = {"model_type": "gemma4_unified_text", "hidden_size_per_layer_input": 0}


@pytest.mark.parametrize(
    ("model_type", "family", "text", "others"),
    [
        ("gemma3", "gemma3", {}, {"vision_config": ONE_HEAD, "mm_tokens_per_image": 4}),
        ("mistral3", "mistral", {}, {"vision_config": ONE_HEAD}),
        ("mistral3", "ministral3", {}, {"vision_config": ONE_HEAD, "tie_word_embeddings": False}),
        ("qwen3_5", "qwen3_5", {}, {"vision_config": QWEN_VISION}),
        ("qwen3_5_moe", "qwen3_5_moe", {}, {"vision_config": QWEN_VISION}),
        ("gemma4", "gemma4", {}, {"vision_config": ONE_HEAD, "audio_config": AUDIO}),
        (
            "gemma4_unified",
            "gemma4",
            UNIFIED,
            {"vision_config": {"mm_embed_dim": 8, "output_proj_dims": 8}, "audio_config": {}},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@torch.no_grad()
def test_a_multimodal_model_is_served_as_its_text_part(tmp_path, model_type, family, text, others):
    text_config = AutoConfig.from_pretrained(write_family(tmp_path, family, window=20, **text))
    config = AutoConfig.for_model(model_type, text_config=text_config, **others)
    model = AutoModelForImageTextToText.from_config(config).float().eval()
    randomize(model, seed=0)
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor(TOKENS[None]).long()).logits[0]
    assert_close(our_logits(tmp_path, TOKENS), expected)

    # The text part's names as the hub has them, and as transformers has them in memory.
    for prefix in ("language_model.model.", "model.language_model."):
        tensors = {
            name.replace("model.language_model.", prefix): tensor.clone()
            for name, tensor in model.state_dict().items()
        }
        save_file(tensors, tmp_path / "model.safetensors")
        assert_close(our_logits(tmp_path, TOKENS), expected)


@pytest.mark.parametrize(
    ("family", "spare"),
    [("qwen3_next", "mtp.fc.weight"), ("gemma4", "model.layers.3.self_attn.k_proj.weight")],
)
def test_tensors_that_transformers_ignores_are_ignored(tmp_path, family, spare):
    expected = our_logits(write_family(tmp_path, family), TOKENS)
    edit_tensors(tmp_path, {spare: torch.ones(2, 2)})
    assert torch.equal(our_logits(tmp_path, TOKENS), expected)


def swap_in_mxfp4(folder):
    """Gives the experts random codes, large enough for the clamps, and returns the due logits."""
    generator, packed, unpacked = torch.Generator().manual_seed(0), {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = tensor.shape
            shape, options = (experts, outputs, inputs // 32), {"generator": generator}
            blocks = torch.randint(256, (*shape, 16), **options).byte()
            scales = torch.randint(122, 126 if "gate" in name else 124, shape, **options).byte()
            packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            unpacked[name] = convert_moe_packed_tensors(blocks, scales)
    edit_tensors(folder, unpacked)
    expected = their_logits(folder, TOKENS)
    edit_tensors(folder, packed)
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    edit_config(folder, quantization_config=settings)
    return expected


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_WEIGHTS_AT_ONCE", 2048)  # in several parts, as real ones come
    expected = swap_in_mxfp4(write_family(tmp_path, "gpt_oss", window=20))
    assert_close(our_logits(tmp_path, TOKENS), expected)
    tensors = FolderCheckpoint(tmp_path).tensors()
    assert tensors["model.layers.1.mlp.experts.3.up_proj.weight"].format == "MXFP4"

    scales = "model.layers.0.mlp.experts.down_proj_scales"
    for damaged, message in [
        (torch.full((4, 64, 3), 255).byte(), "down_proj_scales.* not a finite number"),
        (torch.ones(4, 64, 2).byte(), "needs down_proj_scales"),
        (None, "needs down_proj_scales"),
    ]:
        edit_tensors(tmp_path, {scales: damaged})
        with pytest.raises(StartupError, match=message):
            our_logits(tmp_path, TOKENS)


@pytest.mark.parametrize("family", ["qwen3_next", "phi3"])
def test_fused_matrices_may_be_quantized(tmp_path, family):
    """In FP8 with a scale for each row, so a row that lost its own would show."""
    stored = load_file(write_family(tmp_path, family, dtype=torch.float32) / "model.safetensors")
    rounded, quantized = {}, {}
    for name, matrix in stored.items():
        if "proj" in name:
            scales = matrix.abs().amax(1, keepdim=True) / 448
            levels = (matrix / scales).to(torch.float8_e4m3fn)
            rounded[name] = levels.float() * scales
            quantized |= {name: levels, f"{name}_scale": scales}
    edit_tensors(tmp_path, rounded)
    expected = their_logits(tmp_path, TOKENS)
    edit_tensors(tmp_path, quantized)
    edit_config(tmp_path, quantization_config={"quant_method": "fbgemm_fp8"})
    assert_close(our_logits(tmp_path, TOKENS), expected)
