"""How one family's decoder differs from another's. Every default is Llama's."""

from dataclasses import dataclass
from typing import Literal

from pagewarden_engine.checkpoint.rope import Rope

Activation = Literal["silu", "gelu_tanh"]

MOST_LAYERS = 1024
MOST_EXPERTS = 1024


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of MLPs. A token takes the few that a softmax over its router's logits favours."""

    count: int
    per_token: int
    intermediate_size: int
    renormalized: bool  # whether the shares of a token's experts are scaled to add up to 1


@dataclass(frozen=True, slots=True)
class LayerDesign:
    rope: Rope | None  # None for a layer that is not told positions
    window: int | None = None  # a query sees itself and the window - 1 keys before it
    experts: Experts | None = None


@dataclass(frozen=True, slots=True)
class Design:
    layers: tuple[LayerDesign, ...]
    qkv_bias: bool = False
    output_bias: bool = False  # of attention's last projection
    head_norms: bool = False  # an RMS norm of each query and key head, before RoPE
    output_norms: bool = False  # an RMS norm of what attention and the MLP add to the residual
    gain_offset: float = 0.0  # added to the stored weights of every norm
    activation: Activation = "silu"
    embedding_scale: float = 1.0
    score_scale: float | None = None  # multiplies query . key; None is head_dim ** -0.5
    update_scale: float = 1.0  # multiplies what attention and the MLP add to the residual
    logit_scale: float = 1.0
