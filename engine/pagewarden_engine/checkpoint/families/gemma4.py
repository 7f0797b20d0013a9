"""Gemma 4: wider heads in its full layers, and perhaps shared keys, inputs by layer or experts."""

from dataclasses import replace

from pagewarden_engine.checkpoint.design import MOST_EXPERTS, Design, Experts, LayerDesign
from pagewarden_engine.checkpoint.families.family import Family, read_activation, read_sliding
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.rope import read_proportional_rope

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "rope_theta": 1e6,
        "partial_rotary_factor": 0.25,
    },
}


def _read_heads(fields: Fields, sliding: list[bool]) -> list[tuple[int | None, int | None]]:
    """Each layer's own kv_heads and head_dim. The first files gave one pair for all full layers."""

    def sizes(place: Fields, heads_name: str, dim_name: str) -> tuple[int | None, int | None]:
        kv_heads, head_dim = place.integer(heads_name), place.integer(dim_name)
        if kv_heads and fields.size("num_attention_heads") % kv_heads:
            raise place.refusal(heads_name, "must divide num_attention_heads")
        if head_dim and head_dim % 2:
            raise place.refusal(dim_name, "RoPE needs heads of an even size")
        return kv_heads, head_dim

    if fields.get("per_layer_config") is None:
        kv_heads, head_dim = sizes(fields, "num_global_key_value_heads", "global_head_dim")
        full = kv_heads if fields.flag("attention_k_eq_v") else None, head_dim
        return [(None, None) if slides else full for slides in sliding]

    heads: list[tuple[int | None, int | None]] = [(None, None)] * len(sliding)
    names, by_layer = ("num_key_value_heads", "head_dim"), fields.section("per_layer_config")
    for key in by_layer.values:
        is_layer = key.isdecimal() and len(key) <= 4 and int(key) < len(sliding)
        if not is_layer or by_layer.section(key).values.keys() - names:
            raise fields.refusal("per_layer_config", f"a layer may set only {' and '.join(names)}")
        heads[int(key)] = sizes(by_layer.section(key), *names)
    return heads


def _read_experts(fields: Fields) -> Experts | None:
    if not fields.flag("enable_moe_block"):
        return None
    count, width = fields.size("num_experts", MOST_EXPERTS), fields.size("moe_intermediate_size")
    per_token = fields.size("top_k_experts", count)
    return Experts(count, per_token, width, renormalized=True, beside_mlp=True)


def _read_layers(fields: Fields, count: int) -> tuple[LayerDesign, ...]:
    sliding = read_sliding(fields, count, lambda index: (index + 1) % 6 != 0)
    sliding[-1] = False  # as in transformers, whatever the file says
    ropes, experts = fields.section("rope_parameters"), _read_experts(fields)
    local, far = (read_proportional_rope(fields, ropes.section(kind)) for kind in _ROPES)
    kinds = {
        True: LayerDesign(local, fields.size("sliding_window"), experts),
        False: LayerDesign(
            far, None, experts, keys_as_values=bool(fields.flag("attention_k_eq_v"))
        ),
    }
    layers = [
        replace(kinds[slides], kv_heads=kv_heads, head_dim=head_dim)
        for slides, (kv_heads, head_dim) in zip(sliding, _read_heads(fields, sliding), strict=True)
    ]

    # The last few layers each read the keys of the last one like it that has its own.
    first = count - (fields.integer("num_kv_shared_layers", 0, count) or 0)
    sources = {layer: index for index, layer in enumerate(layers[:first])}
    if not sources.keys() >= set(layers):
        raise fields.refusal("num_kv_shared_layers", "some kind of layer would have no keys")
    wide = 2 * fields.size("intermediate_size") if fields.flag("use_double_wide_mlp") else None
    sharing = (replace(each, keys_from=sources[each], mlp_size=wide) for each in layers[first:])
    return *layers[:first], *sharing


def _read_design(fields: Fields, layers: int) -> Design:
    if fields.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise fields.refusal("use_bidirectional_attention", "text must be attended causally")
    input_size = fields.integer("hidden_size_per_layer_input", lowest=0) or 0
    if input_size and fields.size("vocab_size_per_layer_input") != fields.size("vocab_size"):
        raise fields.refusal("vocab_size_per_layer_input", "must equal vocab_size")
    biased = bool(fields.flag("attention_bias"))
    return Design(
        _read_layers(fields, layers),
        qkv_bias=biased,
        output_bias=biased,
        head_norms=True,
        value_norms=True,
        output_norms=True,
        activation=read_activation(fields, "hidden_activation"),
        embedding_scale=fields.size("hidden_size") ** 0.5,
        score_scale=1.0,
        logit_cap=fields.positive("final_logit_softcapping"),
        layer_scales=True,
        layer_input_size=input_size,
    )


_DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "per_layer_config": None,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
    "rope_parameters": _ROPES,
    "sliding_window": 512,
    "num_kv_shared_layers": 0,
    "final_logit_softcapping": None,
    "use_bidirectional_attention": None,
}

GEMMA4 = Family(
    ("Gemma4ForCausalLM",),
    _DEFAULTS | {"vocab_size_per_layer_input": 262_144, "hidden_size_per_layer_input": 256},
    _read_design,
)
GEMMA4_UNIFIED = Family(
    ("Gemma4UnifiedForCausalLM",),
    _DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024},
    _read_design,
)
