"""How one family's decoder differs from another's. Every default is Llama's."""

from dataclasses import dataclass
from typing import Literal

from pagewarden_engine.checkpoint.rope import Rope

# How a gate and a value combine. For the first three it is activation(gate) * value. gpt-oss's is
# g * sigmoid(1.702 * g) * (v + 1), with g = min(gate, 7) and v = clip(value, -7, 7).
Activation = Literal["silu", "gelu_tanh", "sigmoid", "clamped_silu"]

MOST_LAYERS = 1024
MOST_EXPERTS = 1024
MOST_HEADS = 1024


@dataclass(frozen=True, slots=True)
class Experts:
    """A mixture of MLPs. A token takes the few that a softmax over its router's logits favours."""

    count: int
    per_token: int
    intermediate_size: int
    renormalized: bool  # whether the shares of a token's experts are scaled to add up to 1
    biased: bool = False  # the router, and each matrix of an expert
    shared_size: int = 0  # of one more expert that every token takes, times a sigmoid of its own
    beside_mlp: bool = False  # as in Gemma 4, where it adds to a dense MLP and has its own norms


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
    recurrence: DeltaRule | None = None  # in place of attention
    kv_heads: int | None = None  # these three are the model's, unless they are set
    head_dim: int | None = None
    mlp_size: int | None = None
    keys_from: int | None = None  # an earlier layer like it, whose keys and values it attends to
    keys_as_values: bool = False  # one projection gives both

    def window_within(self, max_context: int) -> int | None:
        """A window that no sequence can outgrow is no window."""
        return self.window if self.window and self.window < max_context else None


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
    score_cap: float | None = None  # a scaled score becomes cap * tanh(score / cap)
    logit_cap: float | None = None  # likewise
    sinks: bool = False  # each head's softmax has one more score, which is learned
    value_norms: bool = False  # with head_norms: one of each value head too, with no gain
    attention_gate: bool = False  # after each query, q_proj has gates for that head's output
    layer_scales: bool = False  # each layer ends by multiplying the residual by its own number
    layer_input_size: int = 0  # with layer_scales: of a token's embedding for each layer
    fused_qkv: bool = False  # qkv_proj holds the three projections, top to bottom
    fused_recurrence: bool = False  # in_proj_qkvz and in_proj_ba hold the six, key head by key head
