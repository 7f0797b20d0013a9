"""Phi-3, 3.5 and 4: Llama with fused matrices, and a RoPE that may be partial or LongRoPE."""

from pagewarden_engine.checkpoint.design import Design, LayerDesign
from pagewarden_engine.checkpoint.families.family import (
    Family,
    read_activation,
    read_head_dim,
    read_shared_window,
)
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.rope import read_long_rope


def _read_design(fields: Fields, layers: int) -> Design:
    window = read_shared_window(fields, layers, fields.integer("sliding_window"))
    layer = LayerDesign(read_long_rope(fields, read_head_dim(fields)), window)
    return Design((layer,) * layers, fused_qkv=True, activation=read_activation(fields))


PHI3 = Family(
    ("Phi3ForCausalLM",),
    {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
    },
    _read_design,
)
