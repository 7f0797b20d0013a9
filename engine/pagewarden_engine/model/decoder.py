"""The decoder of every family. It sees activations only through its back end's operations."""

import ctypes
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Generic

import torch

from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.rope import Rope
from pagewarden_engine.checkpoint.tensors import EMBEDDING, HEAD, Weights
from pagewarden_engine.model.backend import AttentionSpec, Backend, Batch, Rotary, Rows
from pagewarden_engine.model.parameters import parameter_shapes
from pagewarden_engine.model.rope import rotary_table


@dataclass(frozen=True, slots=True)
class Layer(Generic[Rows, Batch]):
    attention_norm: Callable[[Rows, Rows | None], Rows]
    qkv: Callable[[Rows], Rows]
    attention: Callable[[Rows, Batch], Rows]
    attention_out: Callable[[Rows], Rows]
    mlp_norm: Callable[[Rows, Rows | None], Rows]
    mlp: Callable[[Rows], Rows]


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
            update = layer.mlp(rows)  # [tokens, hidden]
        return self.logits(self.final_norm(residual, update), batch)


def chain(first: Callable[[Rows], Rows], second: Callable[[Rows], Rows]) -> Callable[[Rows], Rows]:
    return lambda rows: second(first(rows))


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
    design = config.design
    # The largest tensors go first, while there is most room to hold them twice.
    embed, logits = backend.vocabulary(
        weights.read(EMBEDDING),
        None if config.tied_head else weights.read(HEAD),
        design.embedding_scale,
    )

    @cache
    def rotary(rope: Rope) -> Rotary:
        return rotary_table(config.head_dim, rope.theta, rope.scaling, max_context)

    scale = design.score_scale or config.head_dim**-0.5
    layers = []
    for index, layer in enumerate(design.layers):
        window = layer.window if layer.window and layer.window < max_context else None
        spec = AttentionSpec(
            index, config.heads, config.kv_heads, config.head_dim, scale, rotary(layer.rope), window
        )
        layers.append(_load_layer(weights, config, backend, spec))
        _release_freed_memory()
    final_norm = backend.add_norm(_read_gain(weights, config, "model.norm"), config.norm_eps)
    return Decoder(embed, tuple(layers), final_norm, logits)


def _read_gain(weights: Weights, config: ModelConfig, module: str) -> torch.Tensor:
    stored, offset = weights.read(f"{module}.weight"), config.design.gain_offset
    return stored.float() + offset if offset else stored  # 16 bits would round the sum


def _load_layer(
    weights: Weights, config: ModelConfig, backend: Backend[Rows, Batch], spec: AttentionSpec
) -> Layer[Rows, Batch]:
    design, layer = config.design, f"model.layers.{spec.layer}"

    def read(*modules: str, part: str = "weight") -> torch.Tensor:
        tensors = [weights.read(f"{layer}.{module}.{part}") for module in modules]
        return tensors[0] if len(tensors) == 1 else torch.cat(tensors)

    def gain(module: str) -> torch.Tensor:
        return _read_gain(weights, config, f"{layer}.{module}")

    def norm(module: str) -> Callable[[Rows, Rows | None], Rows]:
        return backend.add_norm(gain(module), config.norm_eps)

    def then_norm(operation: Callable[[Rows], Rows], module: str) -> Callable[[Rows], Rows]:
        normalize = norm(module)
        return lambda rows: normalize(operation(rows), None)

    def linear(*modules: str) -> Callable[[Rows], Rows]:
        biased = f"{layer}.{modules[0]}.bias" in weights
        return backend.linear(read(*modules), read(*modules, part="bias") if biased else None)

    def gated_mlp(module: str) -> Callable[[Rows], Rows]:
        gate, up = read(f"{module}.gate_proj"), read(f"{module}.up_proj")
        return chain(
            backend.gated_linear(gate, up, design.activation), linear(f"{module}.down_proj")
        )

    qkv = linear("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    if design.head_norms:
        gains = [gain("self_attn.q_norm")] * spec.heads + [gain("self_attn.k_norm")] * spec.kv_heads
        qkv = chain(qkv, backend.head_norm(torch.stack(gains), config.norm_eps))
    attention_out = linear("self_attn.o_proj")

    if experts := design.layers[spec.layer].experts:
        mlps = [gated_mlp(f"mlp.experts.{index}") for index in range(experts.count)]
        mlp = backend.mixture(read("mlp.gate"), mlps, experts)
    else:
        mlp = gated_mlp("mlp")

    if design.output_norms:
        attention_out = then_norm(attention_out, "post_attention_layernorm")
        mlp_norm = norm("pre_feedforward_layernorm")
        mlp = then_norm(mlp, "post_feedforward_layernorm")
    else:
        mlp_norm = norm("post_attention_layernorm")
    return Layer(
        norm("input_layernorm"), qkv, backend.attention(spec), attention_out, mlp_norm, mlp
    )


def _release_freed_memory() -> None:
    """glibc keeps freed memory that lies between live allocations, as loading's copies do."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
