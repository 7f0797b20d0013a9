"""Llama 2 and 3, and the models that share their design, such as SmolLM2."""

from pagewarden_engine.checkpoint.design import Design, LayerDesign
from pagewarden_engine.checkpoint.families.family import Family, read_activation, read_sliding
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.rope import read_shared_rope


def _read_design(fields: Fields, layers: int) -> Design:
    if fields.flag("mlp_bias"):
        raise fields.refusal("mlp_bias", "only an MLP without biases is supported")
    # transformers' Llama would apply a window to its cache but not to the prompt.
    window = fields.flag("use_sliding_window") is not False and fields.get("sliding_window")
    slides = any(read_sliding(fields, layers, lambda _: True)) and window
    if slides and fields.size("sliding_window") < fields.size("max_position_embeddings"):
        raise fields.refusal("sliding_window", "Llama has none. Remove it, or use the type mistral")
    biased = bool(fields.flag("attention_bias"))
    return Design(
        (LayerDesign(read_shared_rope(fields)),) * layers,
        qkv_bias=biased,
        output_bias=biased,
        activation=read_activation(fields),
    )


LLAMA = Family(
    ("LlamaForCausalLM", "LLaMAForCausalLM"),  # the earliest conversions have the second spelling
    {"max_position_embeddings": 2048, "rope_theta": 1e4},
    _read_design,
)
