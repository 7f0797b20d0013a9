"""How one family's decoder differs from another's. Every default is Llama's."""

from dataclasses import dataclass
from typing import Literal

from pagewarden_engine.checkpoint.rope import Rope

# How a gate and a value combine. For the first three it is activation(gate) * value. gpt-oss's is
# g * sigmoid(1.702 * g) * (v + 1), with g = min(gate, 7) and v = clip(value, -7, 7).
Activation = Literal["silu", "gelu_tanh", "sigmoid", "clamped_silu"]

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
class DeltaRule:
    """The sizes of a Gated DeltaNet layer, which keeps a state in place of keys and values."""

    key_heads: int
    value_heads: int  # a multiple of key_heads
    key_dim: int  # at least taps - 1
    value_dim: int
    taps: int  # of its convolution, and at least 2

    @property
    def channels(self) -> int:
        """Its queries, keys and values, which all pass through the convolution."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim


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
