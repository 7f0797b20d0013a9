"""The decoder of every family. It sees activations only through its back end's operations."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Protocol

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.rope import Rope
from pagewarden_engine.checkpoint.stored import EMBEDDING, HEAD, Shape
from pagewarden_engine.model.backend import (
    AttentionSpec,
    Backend,
    Batch,
    Expert,
    Matrix,
    Rotary,
    Router,
    Rows,
)
from pagewarden_engine.model.rope import layer_table


class Parameters(Protocol):
    """Gives tensors by name. The caller says what shape each must have."""

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix: ...

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        """For what is small, and so never quantized."""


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
    logits: Callable[[Rows], Rows]
    wanted: Callable[[Rows, Batch], Rows]

    def forward(self, batch: Batch) -> Rows:
        """Writes the batch's keys and values to the pool. Returns float32 [outputs, vocabulary]."""
        residual = self.embed(batch)  # [tokens, hidden]
        update = None  # each norm first adds this to the residual, in place
        for layer in self.layers:
            rows = layer.attention_norm(residual, update)
            rows = layer.qkv(rows)  # [tokens, (heads + 2 * kv_heads) * head_dim]
            rows = layer.attention(rows, batch)  # [tokens, heads * head_dim]
            if layer is self.layers[-1]:  # the other tokens have left their keys, and are done
                rows, residual = self.wanted(rows, batch), self.wanted(residual, batch)
            update = layer.attention_out(rows)  # [tokens, hidden]

            rows = layer.mlp_norm(residual, update)
            update = layer.mlp(rows)  # [tokens, hidden]
        return self.logits(self.final_norm(residual, update))


def chain(first: Callable[[Rows], Rows], second: Callable[[Rows], Rows]) -> Callable[[Rows], Rows]:
    return lambda rows: second(first(rows))


def load_decoder(
    config: ModelConfig,
    parameters: Parameters,
    backend: Backend[Rows, Batch],
    max_context: int,
    positions: int | None = None,
    first_layer: int = 0,
) -> Decoder[Rows, Batch]:
    """Hands the weights to the back end, a few at a time. The caller then allocates the pool.

    `positions` is the longest sequence that the pool can hold, if that is below `max_context`.
    `first_layer` is its place among the pool's layers, where a draft model's follow its target's.
    """
    design, vocabulary = config.design, (config.vocab_size, config.hidden_size)
    embed, logits = backend.vocabulary(
        parameters.matrix(EMBEDDING, *vocabulary),
        None if config.tied_head else parameters.matrix(HEAD, *vocabulary),
        design.embedding_scale / design.update_scale,
    )

    @cache
    def rotary(rope: Rope | None) -> Rotary:
        return layer_table(config.head_dim, rope, positions or max_context)

    scale = design.score_scale or config.head_dim**-0.5
    layers = []
    for index, layer in enumerate(design.layers):
        window = layer.window if layer.window and layer.window < max_context else None
        spec = AttentionSpec(
            index, config.heads, config.kv_heads, config.head_dim, scale, rotary(layer.rope), window
        )
        layers.append(_load_layer(config, parameters, backend, spec))
    gain = parameters.floats("model.norm.weight", config.hidden_size) + design.gain_offset
    final_norm = backend.add_norm(gain * design.logit_scale, _residual_eps(config))
    return Decoder(embed, tuple(layers), final_norm, logits, backend.wanted)


def _residual_eps(config: ModelConfig) -> float:
    """The residual is kept divided by update_scale, so that updates are added as they are.

    Only norms read it, and with this epsilon they give what they would have.
    """
    return config.norm_eps / config.design.update_scale**2


def _load_layer(
    config: ModelConfig, parameters: Parameters, backend: Backend[Rows, Batch], spec: AttentionSpec
) -> Layer[Rows, Batch]:
    design, layer, hidden = config.design, f"model.layers.{spec.layer}", config.hidden_size
    queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

    def matrix(module: str, outputs: int, inputs: int) -> Matrix:
        return parameters.matrix(f"{layer}.{module}.weight", outputs, inputs)

    def gain(module: str, width: int) -> NDArray[np.float32]:
        return parameters.floats(f"{layer}.{module}.weight", width) + design.gain_offset

    def norm(module: str) -> Callable[[Rows, Rows | None], Rows]:
        return backend.add_norm(gain(module, hidden), _residual_eps(config))

    def then_norm(operation: Callable[[Rows], Rows], module: str) -> Callable[[Rows], Rows]:
        normalize = norm(module)
        return lambda rows: normalize(operation(rows), None)

    def projection(inputs: int, biased: bool, **outputs: int) -> Callable[[Rows], Rows]:
        sizes = {f"self_attn.{name}": size for name, size in outputs.items()}
        matrices = [matrix(module, size, inputs) for module, size in sizes.items()]
        biases = (parameters.floats(f"{layer}.{each}.bias", size) for each, size in sizes.items())
        return backend.linear(matrices, np.concatenate(list(biases)) if biased else None)

    def gated_mlp(module: str, width: int) -> Callable[[Rows], Rows]:
        gate, up = (matrix(f"{module}.{name}", width, hidden) for name in ("gate_proj", "up_proj"))
        return chain(
            backend.gated_linear(gate, up, design.activation),
            backend.linear([matrix(f"{module}.down_proj", hidden, width)], None),
        )

    qkv = projection(hidden, design.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys)
    if design.head_norms:
        gains = [gain(f"self_attn.{name}", spec.head_dim) for name in ("q_norm", "k_norm")]
        each_head = np.repeat(gains, [spec.heads, spec.kv_heads], axis=0)
        qkv = chain(qkv, backend.head_norm(each_head, config.norm_eps))
    attention_out = projection(queries, design.output_bias, o_proj=hidden)

    if experts := design.layers[spec.layer].experts:
        width = experts.intermediate_size
        mlps = (
            Expert(
                matrix(f"mlp.experts.{index}.gate_proj", width, hidden),
                matrix(f"mlp.experts.{index}.up_proj", width, hidden),
                matrix(f"mlp.experts.{index}.down_proj", hidden, width),
            )
            for index in range(experts.count)
        )
        router = Router(parameters.floats(f"{layer}.mlp.gate.weight", experts.count, hidden))
        mix = backend.mixture(router, mlps, experts, design.activation)

        def mlp(rows: Rows) -> Rows:
            return mix(rows, rows)
    else:
        mlp = gated_mlp("mlp", config.intermediate_size)

    if design.output_norms:
        attention_out = then_norm(attention_out, "post_attention_layernorm")
        mlp_norm = norm("pre_feedforward_layernorm")
        mlp = then_norm(mlp, "post_feedforward_layernorm")
    else:
        mlp_norm = norm("post_attention_layernorm")
    return Layer(
        norm("input_layernorm"), qkv, backend.attention(spec), attention_out, mlp_norm, mlp
    )


def parameter_shapes(config: ModelConfig) -> dict[str, Shape]:
    """The tensors that a checkpoint must hold: those that loading asks for."""
    dry_run: Any = _DryRun()
    load_decoder(config, dry_run, dry_run, max_context=0)
    return dict(dry_run.shapes)


class _DryRun:
    """Parameters that only note their shapes, and a back end that ignores them."""

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        self.shapes[name] = shape
        return np.zeros(1, np.float32)

    matrix = floats

    def mixture(self, router: Router, mlps: Any, *design: object) -> None:
        list(mlps)

    def __getattr__(self, operation: str) -> Callable[..., object]:
        return lambda *arguments: (None, None)  # a pair, as vocabulary() returns
