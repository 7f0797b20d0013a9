"""Granite 3, which is Llama with four multipliers, and those of Granite 4 that are as dense."""

from pagewarden_engine.checkpoint.design import Design, LayerDesign
from pagewarden_engine.checkpoint.families.family import Family, read_activation
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.rope import Rope, read_shared_rope


def _design(fields: Fields, layers: int, rope: Rope | None) -> Design:
    def multiplier(name: str) -> float:
        return fields.required(name, fields.number(name, 1e-6, 1e6))

    if fields.flag("mlp_bias"):
        raise fields.refusal("mlp_bias", "only an MLP without biases is supported")
    biased = bool(fields.flag("attention_bias"))
    return Design(
        (LayerDesign(rope),) * layers,
        qkv_bias=biased,
        output_bias=biased,
        activation=read_activation(fields),
        embedding_scale=multiplier("embedding_multiplier"),
        score_scale=multiplier("attention_multiplier"),
        update_scale=multiplier("residual_multiplier"),
        logit_scale=1 / multiplier("logits_scaling"),
    )


def _read_granite(fields: Fields, layers: int) -> Design:
    return _design(fields, layers, read_shared_rope(fields))


def _read_granite4(fields: Fields, layers: int) -> Design:
    if fields.get("layer_types") not in (["attention"] * layers, ["full_attention"] * layers):
        raise fields.refusal(
            "layer_types", f"must be {layers} of attention: Mamba is not supported"
        )
    if fields.integer("num_local_experts", lowest=0):
        raise fields.refusal("num_local_experts", "only a Granite without experts is supported")
    has_rope = fields.text("position_embedding_type") == "rope"
    return _design(fields, layers, read_shared_rope(fields) if has_rope else None)


_DEFAULTS = {
    "max_position_embeddings": 2048,
    "rope_theta": 1e4,
    "embedding_multiplier": 1,
    "attention_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
}

GRANITE = Family(("GraniteForCausalLM",), _DEFAULTS, _read_granite)
GRANITE4 = Family(
    ("GraniteMoeHybridForCausalLM",),
    _DEFAULTS
    | {"num_local_experts": 8, "shared_intermediate_size": 1024, "position_embedding_type": None},
    _read_granite4,
    mlp_size_name="shared_intermediate_size",
)
