"""Qwen2 and 2.5, with biases, and Qwen3, with norms on its heads and perhaps experts."""

from pagewarden_engine.checkpoint.design import Design, LayerDesign
from pagewarden_engine.checkpoint.families.family import (
    Family,
    read_activation,
    read_experts,
    read_shared_window,
    read_sliding,
    read_sparse,
)
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.rope import read_shared_rope


def _read_qwen2(fields: Fields, layers: int) -> Design:
    return Design(_dense_layers(fields, layers), qkv_bias=True, activation=read_activation(fields))


def _read_qwen3(fields: Fields, layers: int) -> Design:
    return _with_head_norms(fields, _dense_layers(fields, layers))


def _read_qwen3_moe(fields: Fields, layers: int) -> Design:
    rope, window = read_shared_rope(fields), read_shared_window(fields, layers, _window(fields))
    renormalized = bool(fields.flag("norm_topk_prob"))
    experts = read_experts(fields, "moe_intermediate_size", renormalized=renormalized)
    sparse = read_sparse(fields, layers)
    return _with_head_norms(
        fields, tuple(LayerDesign(rope, window, experts if each else None) for each in sparse)
    )


def _window(fields: Fields) -> int | None:
    return fields.integer("sliding_window") if fields.flag("use_sliding_window") else None


def _dense_layers(fields: Fields, layers: int) -> tuple[LayerDesign, ...]:
    rope, window = read_shared_rope(fields), _window(fields)
    first = fields.integer("max_window_layers", lowest=0) or 0
    sliding = read_sliding(fields, layers, lambda index: index >= first)
    return tuple(LayerDesign(rope, window if slides else None) for slides in sliding)


def _with_head_norms(fields: Fields, layers: tuple[LayerDesign, ...]) -> Design:
    biased = bool(fields.flag("attention_bias"))
    return Design(
        layers,
        qkv_bias=biased,
        output_bias=biased,
        head_norms=True,
        activation=read_activation(fields),
    )


_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 32,
    "rope_theta": 1e4,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_MOE_DEFAULTS = {
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}

QWEN2 = Family(("Qwen2ForCausalLM",), _DEFAULTS, _read_qwen2)
QWEN3 = Family(("Qwen3ForCausalLM",), _DEFAULTS | {"head_dim": 128}, _read_qwen3)
QWEN3_MOE = Family(("Qwen3MoeForCausalLM",), _DEFAULTS | _MOE_DEFAULTS, _read_qwen3_moe)
