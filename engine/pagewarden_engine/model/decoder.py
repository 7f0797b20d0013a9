"""A Llama decoder. It sees activations only through its back end's operations."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

import torch

from pagewarden_engine.backends.interface import AttentionSpec, Backend, Batch, Rows
from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.model.rope import rotary_table
from pagewarden_engine.model.weights import EMBEDDING, HEAD, Shape, Weights


@dataclass(frozen=True, slots=True)
class Layer(Generic[Rows, Batch]):
    attention_norm: Callable[[Rows, Rows | None], Rows]
    qkv: Callable[[Rows], Rows]
    attention: Callable[[Rows, Batch], Rows]
    attention_out: Callable[[Rows], Rows]
    mlp_norm: Callable[[Rows, Rows | None], Rows]
    gate_up: Callable[[Rows], Rows]
    down: Callable[[Rows], Rows]


@dataclass(frozen=True, slots=True)
class Decoder(Generic[Rows, Batch]):
    embed: Callable[[Batch], Rows]
    layers: tuple[Layer[Rows, Batch], ...]
    final_norm: Callable[[Rows, Rows | None], Rows]
    logits: Callable[[Rows, Batch], torch.Tensor]

    def forward(self, batch: Batch) -> torch.Tensor:
        """Writes the batch's keys and values to the pool. Returns float32 [outputs, vocabulary]."""
        residual = self.embed(batch)  # [tokens, hidden]
        update = None  # each norm first adds this to the residual, in place
        for layer in self.layers:
            rows = layer.attention_norm(residual, update)
            rows = layer.qkv(rows)  # [tokens, (heads + 2 * kv_heads) * head_dim]
            rows = layer.attention(rows, batch)  # [tokens, heads * head_dim]
            update = layer.attention_out(rows)  # [tokens, hidden]

            rows = layer.mlp_norm(residual, update)
            rows = layer.gate_up(rows)  # [tokens, intermediate]
            update = layer.down(rows)  # [tokens, hidden]
        return self.logits(self.final_norm(residual, update), batch)


def load_decoder(
    folder: Path,
    config: ModelConfig,
    backend: Backend[Rows, Batch],
    *,
    dtype: str,
    max_context: int,
    on_progress: Callable[[int, int], None],
) -> Decoder[Rows, Batch]:
    """Hands the weights to the back end, a few at a time. The caller then allocates the pool.

    The dtype is "bfloat16", "float16", "float32", or "auto" for each tensor's stored type.
    Progress is (bytes read, bytes in all).
    """
    weights = Weights(folder, parameter_shapes(config), dtype, on_progress)
    # The largest tensors go first, while there is most room to hold them twice.
    embed, logits = backend.vocabulary(
        weights.read(EMBEDDING), None if config.tied_head else weights.read(HEAD)
    )
    rotary = rotary_table(config.head_dim, config.rope_theta, config.rope_scaling, max_context)
    layers = []
    for index in range(config.layers):
        spec = AttentionSpec(
            index, config.heads, config.kv_heads, config.head_dim, config.head_dim**-0.5, rotary
        )
        layers.append(_load_layer(weights, backend, spec, config.norm_eps))
        _release_freed_memory()
    final_norm = backend.add_norm(weights.read("model.norm.weight"), config.norm_eps)
    return Decoder(embed, tuple(layers), final_norm, logits)


def parameter_shapes(config: ModelConfig) -> Iterator[tuple[str, Shape]]:
    """Every tensor that a checkpoint with this config holds."""
    hidden, intermediate = config.hidden_size, config.intermediate_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    projections = {
        "q_proj": (queries, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, queries),
    }
    if not config.tied_head:
        yield HEAD, (config.vocab_size, hidden)
    yield EMBEDDING, (config.vocab_size, hidden)
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm.weight", (hidden,)
        for name, shape in projections.items():
            yield f"{layer}.self_attn.{name}.weight", shape
            if config.attention_bias:
                yield f"{layer}.self_attn.{name}.bias", shape[:1]
        yield f"{layer}.post_attention_layernorm.weight", (hidden,)
        yield f"{layer}.mlp.gate_proj.weight", (intermediate, hidden)
        yield f"{layer}.mlp.up_proj.weight", (intermediate, hidden)
        yield f"{layer}.mlp.down_proj.weight", (hidden, intermediate)
    yield "model.norm.weight", (hidden,)


def _load_layer(
    weights: Weights, backend: Backend[Rows, Batch], spec: AttentionSpec, eps: float
) -> Layer[Rows, Batch]:
    layer = f"model.layers.{spec.layer}"

    def read(*modules: str, part: str = "weight") -> torch.Tensor:
        tensors = [weights.read(f"{layer}.{module}.{part}") for module in modules]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    def linear(*modules: str) -> Callable[[Rows], Rows]:
        biased = f"{layer}.{modules[0]}.bias" in weights
        return backend.linear(read(*modules), read(*modules, part="bias") if biased else None)

    return Layer(
        attention_norm=backend.add_norm(read("input_layernorm"), eps),
        qkv=linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        attention=backend.attention(spec),
        attention_out=linear("self_attn.o_proj"),
        mlp_norm=backend.add_norm(read("post_attention_layernorm"), eps),
        gate_up=backend.gated_linear(read("mlp.gate_proj"), read("mlp.up_proj")),
        down=linear("mlp.down_proj"),
    )


def _release_freed_memory() -> None:
    """glibc keeps freed memory that lies between live allocations, as loading's copies do."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
