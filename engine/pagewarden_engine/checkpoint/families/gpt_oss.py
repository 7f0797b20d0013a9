"""gpt-oss: attention with sinks, a window on every other layer, and experts with biases."""

from dataclasses import replace

from pagewarden_engine.checkpoint.design import Design, LayerDesign
from pagewarden_engine.checkpoint.families.family import Family, read_experts, read_sliding
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.rope import read_shared_rope

_ACTIVATION = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}  # which "clamped_silu" has built in
_ROPE = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def _read_design(fields: Fields, layers: int) -> Design:
    for name, value in _ACTIVATION.items():
        if fields.get(name) != value:
            raise fields.refusal(name, f"only {value:g} is supported")
    rope, window = read_shared_rope(fields), fields.integer("sliding_window")
    experts = replace(read_experts(fields, "intermediate_size", renormalized=True), biased=True)
    sliding = read_sliding(fields, layers, lambda index: index % 2 == 0)
    biased = bool(fields.flag("attention_bias"))
    return Design(
        tuple(LayerDesign(rope, window if slides else None, experts) for slides in sliding),
        qkv_bias=biased,
        output_bias=biased,
        sinks=True,
        activation="clamped_silu",
    )


GPT_OSS = Family(
    ("GptOssForCausalLM",),
    {
        **_ACTIVATION,
        "max_position_embeddings": 131_072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "sliding_window": 128,
        "rope_theta": 150_000,
        "rope_parameters": _ROPE,
        "num_experts": 128,
        "num_experts_per_tok": 4,
    },
    _read_design,
)
