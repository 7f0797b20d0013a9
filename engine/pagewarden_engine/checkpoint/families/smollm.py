"""SmolLM3, which is Llama with some layers that have no RoPE."""

from pagewarden_engine.checkpoint.design import Design, LayerDesign
from pagewarden_engine.checkpoint.families.family import Family, read_activation, read_sliding
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.rope import read_shared_rope


def _read_turning(fields: Fields, layers: int) -> list[int]:
    turning = fields.get("no_rope_layers")  # despite its name, 1 is a layer with RoPE
    if turning is None:
        period = fields.size("no_rope_layer_interval")
        return [(index + 1) % period != 0 for index in range(layers)]
    if not (
        isinstance(turning, list)
        and len(turning) >= layers
        and all(each in (0, 1) for each in turning)
    ):
        raise fields.refusal("no_rope_layers", f"must be {layers} of 0 or 1")
    return turning[:layers]


def _read_design(fields: Fields, layers: int) -> Design:
    if fields.flag("mlp_bias"):
        raise fields.refusal("mlp_bias", "only an MLP without biases is supported")
    rope, turning = read_shared_rope(fields), _read_turning(fields, layers)
    windowed = bool(fields.flag("use_sliding_window"))
    sliding = read_sliding(fields, layers, lambda index: windowed and not turning[index])
    window, biased = fields.integer("sliding_window"), bool(fields.flag("attention_bias"))
    return Design(
        tuple(
            LayerDesign(rope if turns else None, window if slides else None)
            for turns, slides in zip(turning, sliding, strict=True)
        ),
        qkv_bias=biased,
        output_bias=biased,
        activation=read_activation(fields),
    )


SMOLLM3 = Family(
    ("SmolLM3ForCausalLM",),
    {
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "no_rope_layers": None,
        "no_rope_layer_interval": 4,
    },
    _read_design,
)
