"""Qwen3-Next, and Qwen3.5 and 3.6, most of whose layers are Gated DeltaNet and not attention."""

from dataclasses import replace

from pagewarden_engine.checkpoint.design import MOST_HEADS, DeltaRule, Design, Experts, LayerDesign
from pagewarden_engine.checkpoint.families.family import (
    Family,
    read_experts,
    read_head_dim,
    read_layers_of_type,
    read_sparse,
)
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.rope import read_shared_rope


def _read_rule(fields: Fields) -> DeltaRule:
    for name in ("hidden_act", "output_gate_type"):
        if fields.text(name) not in (None, "silu", "swish"):
            raise fields.refusal(name, 'only "silu" is supported')
    key_heads = fields.size("linear_num_key_heads")
    value_heads = fields.size("linear_num_value_heads", MOST_HEADS)
    if value_heads % key_heads:
        raise fields.refusal("linear_num_key_heads", f"must divide the {value_heads} value heads")
    key_dim, name = fields.size("linear_key_head_dim"), "linear_conv_kernel_dim"
    taps = fields.required(name, fields.integer(name, lowest=2, highest=key_dim + 1))
    return DeltaRule(key_heads, value_heads, key_dim, fields.size("linear_value_head_dim"), taps)


def _read_experts(fields: Fields, *, renormalized: bool) -> Experts:
    experts = read_experts(fields, "moe_intermediate_size", renormalized=renormalized)
    return replace(experts, shared_size=fields.size("shared_expert_intermediate_size"))


def _design(fields: Fields, mixtures: list[Experts | None]) -> Design:
    if fields.flag("attn_output_gate") is False:
        raise fields.refusal("attn_output_gate", "only gated attention is supported")
    # Multimodal RoPE gives text one position on all three axes, which makes it plain RoPE.
    rope, rule = read_shared_rope(fields, partial_of=read_head_dim(fields)), _read_rule(fields)
    period = fields.size("full_attention_interval")
    recurrent = read_layers_of_type(
        fields, len(mixtures), "linear_attention", lambda index: (index + 1) % period != 0
    )
    biased = bool(fields.flag("attention_bias"))
    return Design(
        tuple(
            LayerDesign(None, experts=experts, recurrence=rule)
            if recurs
            else LayerDesign(rope, experts=experts)
            for recurs, experts in zip(recurrent, mixtures, strict=True)
        ),
        qkv_bias=biased,
        output_bias=biased,
        head_norms=True,
        attention_gate=True,
        gain_offset=1.0,
    )


def _read_dense(fields: Fields, layers: int) -> Design:
    return _design(fields, [None] * layers)


def _read_moe(fields: Fields, layers: int) -> Design:
    return _design(fields, [_read_experts(fields, renormalized=True)] * layers)


def _read_next(fields: Fields, layers: int) -> Design:
    experts = _read_experts(fields, renormalized=bool(fields.flag("norm_topk_prob")))
    mixtures = [experts if sparse else None for sparse in read_sparse(fields, layers)]
    return replace(_design(fields, mixtures), fused_recurrence=True)


_DEFAULTS = {
    "max_position_embeddings": 32_768,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE_DEFAULTS = _DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_NEXT_DEFAULTS = _MOE_DEFAULTS | {
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
    "decoder_sparse_step": 1,
}

QWEN3_NEXT = Family(("Qwen3NextForCausalLM",), _NEXT_DEFAULTS, _read_next)
QWEN3_5 = Family(("Qwen3_5ForCausalLM",), _DEFAULTS, _read_dense)
QWEN3_5_MOE = Family(
    ("Qwen3_5MoeForCausalLM",),
    _MOE_DEFAULTS,
    _read_moe,
    mlp_size_name="shared_expert_intermediate_size",
)
