"""Gemma 2 and 3: layers with a window and without. 2 caps its scores, and 3 norms its heads."""

from dataclasses import replace

from pagewarden_engine.checkpoint.design import Design, LayerDesign
from pagewarden_engine.checkpoint.families.family import Family, read_activation, read_sliding
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.rope import read_rope, read_shared_rope


def _read_gemma2(fields: Fields, layers: int) -> Design:
    rope, window = read_shared_rope(fields), fields.integer("sliding_window")
    sliding = read_sliding(fields, layers, lambda index: index % 2 == 0)
    return replace(
        _design(fields, tuple(LayerDesign(rope, window if each else None) for each in sliding)),
        score_cap=fields.positive("attn_logit_softcapping"),
        logit_cap=fields.positive("final_logit_softcapping"),
    )


def _read_gemma3(fields: Fields, layers: int) -> Design:
    ropes = fields.section("rope_parameters")
    if ropes.values.keys() - {"full_attention", "sliding_attention"}:
        raise fields.refusal("rope_parameters", "must hold full_attention and sliding_attention")
    far = ropes.section("full_attention")
    if fields.get("rope_scaling"):  # the older spelling, which is for the full layers alone
        far = fields.section("rope_scaling").over(far.values)
    full = LayerDesign(read_rope(fields, far, "rope_theta"))
    local = LayerDesign(
        read_rope(fields, ropes.section("sliding_attention"), "rope_local_base_freq"),
        fields.integer("sliding_window"),
    )
    period = fields.size("sliding_window_pattern")
    sliding = read_sliding(fields, layers, lambda index: (index + 1) % period != 0)
    design = _design(fields, tuple(local if slides else full for slides in sliding))
    return replace(design, head_norms=True)


def _design(fields: Fields, layers: tuple[LayerDesign, ...]) -> Design:
    biased, name = bool(fields.flag("attention_bias")), "query_pre_attn_scalar"
    return Design(
        layers,
        qkv_bias=biased,
        output_bias=biased,
        output_norms=True,
        gain_offset=1.0,
        activation=read_activation(fields, "hidden_activation"),
        embedding_scale=fields.size("hidden_size") ** 0.5,
        score_scale=fields.required(name, fields.positive(name)) ** -0.5,
    )


_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2_DEFAULTS = {
    "max_position_embeddings": 8192,
    "rope_theta": 1e4,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
# A multimodal checkpoint's text_config lists only what differs from these, sizes included.
_GEMMA3_DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131_072,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "sliding_window_pattern": 6,
}

GEMMA2 = Family(("Gemma2ForCausalLM",), _DEFAULTS | _GEMMA2_DEFAULTS, _read_gemma2)
GEMMA3 = Family(("Gemma3ForCausalLM",), _DEFAULTS | _GEMMA3_DEFAULTS, _read_gemma3)
