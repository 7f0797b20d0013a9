"""Mistral adds a window to Llama, Mixtral experts too, and Ministral 3 scales late queries."""

from pagewarden_engine.checkpoint.design import Design, LayerDesign
from pagewarden_engine.checkpoint.families.family import (
    Family,
    read_activation,
    read_experts,
    read_shared_window,
    read_sliding,
)
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.rope import read_shared_rope


def _read_mistral(fields: Fields, layers: int) -> Design:
    rope, window = read_shared_rope(fields), fields.integer("sliding_window")
    sliding = read_sliding(fields, layers, lambda _: True)
    return Design(
        tuple(LayerDesign(rope, window if slides else None) for slides in sliding),
        activation=read_activation(fields),
    )


def _read_ministral3(fields: Fields, layers: int) -> Design:
    window = read_shared_window(fields, layers, fields.integer("sliding_window"))
    layer = LayerDesign(read_shared_rope(fields, scaled_queries=True), window)
    return Design((layer,) * layers, activation=read_activation(fields))


def _read_mixtral(fields: Fields, layers: int) -> Design:
    experts = read_experts(fields, "intermediate_size", renormalized=True)
    window = read_shared_window(fields, layers, fields.integer("sliding_window"))
    layer = LayerDesign(read_shared_rope(fields), window, experts)
    return Design((layer,) * layers, activation=read_activation(fields))


_DEFAULTS = {"max_position_embeddings": 131_072, "num_key_value_heads": 8}

MISTRAL = Family(
    ("MistralForCausalLM", "MinistralForCausalLM"),  # the second has layers without the window
    _DEFAULTS | {"rope_theta": 1e4, "sliding_window": 4096},
    _read_mistral,
)
MINISTRAL3 = Family(
    ("Ministral3ForCausalLM",),
    {
        "max_position_embeddings": 262_144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16_384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
    _read_ministral3,
)
MIXTRAL = Family(
    ("MixtralForCausalLM",),
    _DEFAULTS
    | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts": 8, "num_experts_per_tok": 2},
    _read_mixtral,
)
