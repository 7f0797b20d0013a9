"""The decoder of every family. It sees activations only through its back end's operations."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Generic

import numpy as np

from pagewarden_engine.checkpoint.adapter import Adapter
from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.rope import Rope
from pagewarden_engine.checkpoint.stored import Shape
from pagewarden_engine.checkpoint.tensor_names import idle_names
from pagewarden_engine.model.adapters import Adaptations, zeros_like
from pagewarden_engine.model.attention import load_attention
from pagewarden_engine.model.backend import Backend, Batch, Expert, Floats, Rotary, Router, Rows
from pagewarden_engine.model.layer_inputs import Ending, load_ending, load_layer_inputs
from pagewarden_engine.model.loader import Loader, Norm, Operation, Parameters, Part
from pagewarden_engine.model.mlp import Mlp, load_mlp
from pagewarden_engine.model.recurrence import load_recurrence
from pagewarden_engine.model.rope import layer_table


@dataclass(frozen=True, slots=True)
class Layer(Generic[Rows, Batch]):
    mixer_norm: Norm[Rows]
    mixer: Operation[Rows, Batch]  # attention or a recurrence: where tokens meet
    mixer_out: Operation[Rows, Batch]
    mlp_norm: Norm[Rows]
    mlp: Mlp[Rows, Batch]
    ending: Ending[Rows, Batch] | None = None


@dataclass(frozen=True, slots=True)
class Decoder(Generic[Rows, Batch]):
    embed: Callable[[Batch], Rows]
    layers: tuple[Layer[Rows, Batch], ...]
    final_norm: Norm[Rows]
    logits: Operation[Rows, Batch]
    wanted: Operation[Rows, Batch]
    layer_inputs: Operation[Rows, Batch] | None = None

    def forward(self, batch: Batch) -> Rows:
        """Writes the batch's keys and states to the pool. Returns float32 [outputs, vocabulary]."""
        residual = self.embed(batch)  # [tokens, hidden]
        inputs = self.layer_inputs(residual, batch) if self.layer_inputs else None
        update = None  # each norm first adds this to the residual, in place
        for layer in self.layers:
            rows = layer.mixer(layer.mixer_norm(residual, update), batch)  # the heads' outputs
            if layer is self.layers[-1]:  # the other tokens have left their keys, and are done
                rows, residual = self.wanted(rows, batch), self.wanted(residual, batch)
                inputs = None if inputs is None else self.wanted(inputs, batch)
            update = layer.mixer_out(rows, batch)  # [tokens, hidden]

            update = layer.mlp(layer.mlp_norm(residual, update), residual, batch)
            if layer.ending:
                layer.ending(residual, update, inputs, batch)
                update = None
        return self.logits(self.final_norm(residual, update), batch)


def load_decoder(
    config: ModelConfig,
    parameters: Parameters,
    backend: Backend[Rows, Batch],
    max_context: int,
    positions: int | None = None,
    first_layer: int = 0,
    adapters: Sequence[Adapter] = (),
) -> Decoder[Rows, Batch]:
    """Hands the weights to the back end, a few at a time. The caller then allocates the pool.

    `positions` is the longest sequence that the pool can hold, if that is below `max_context`.
    `first_layer` is its place among the pool's layers, where a draft model's follow its target's.
    The adapters are numbered from 1, and are checked before any weight is read.
    """
    check_adapters(config, adapters)
    loader = Loader(config, parameters, backend, Adaptations(adapters, Adapter.read))
    return _load(loader, max_context, positions or max_context, first_layer)


def parameter_shapes(config: ModelConfig) -> dict[str, Shape]:
    """The tensors that a checkpoint must hold: those that loading asks for."""
    return _rehearse(config, ())


def check_adapters(config: ModelConfig, adapters: Sequence[Adapter]) -> None:
    """Raises StartupError unless every pair of factors fits a projection. It reads only headers."""
    if adapters:
        _rehearse(config, adapters)


def _load(
    loader: Loader[Rows, Batch], max_context: int, positions: int, first_layer: int
) -> Decoder[Rows, Batch]:
    config, design, model = loader.config, loader.config.design, loader.within("model")
    embed, logits = _load_vocabulary(loader)

    @cache
    def rotary(rope: Rope | None, head_dim: int) -> Rotary:
        return layer_table(head_dim, rope, positions, max_context)

    layers = []
    for index, layer in enumerate(design.layers):
        own = model.within(f"layers.{index}")
        if rule := layer.recurrence:
            mixer = load_recurrence(own.within("linear_attn"), rule, first_layer + index)
        else:
            mixer = load_attention(
                own.within("self_attn"),
                layer,
                first_layer + (index if layer.keys_from is None else layer.keys_from),
                rotary(layer.rope, config.heads_of(layer)[1]),
                layer.window_within(max_context),
            )
        layers.append(_load_layer(replace(own, on_wanted=index == config.layers - 1), index, mixer))
    return Decoder(
        embed,
        tuple(layers),
        model.norm("norm", design.logit_scale),
        logits,
        loader.backend.wanted,
        load_layer_inputs(model) if design.layer_input_size else None,
    )


def _load_vocabulary(
    loader: Loader[Rows, Batch],
) -> tuple[Callable[[Batch], Rows], Operation[Rows, Batch]]:
    config, design = loader.config, loader.config.design
    size, hidden = config.vocab_size, config.hidden_size
    embed, head = loader.backend.vocabulary(
        loader.matrix("model.embed_tokens", size, hidden),
        None if config.tied_head else loader.matrix("lm_head", size, hidden),
        design.embedding_scale / design.update_scale,
    )
    logits = replace(loader, on_wanted=True).adapted(head, hidden, Part("lm_head", size))
    if not design.logit_cap:
        return embed, logits
    cap = loader.backend.soft_cap(design.logit_cap)
    return embed, lambda rows, batch: cap(logits(rows, batch))


def _load_layer(
    loader: Loader[Rows, Batch], index: int, mixer: Operation[Rows, Batch]
) -> Layer[Rows, Batch]:
    config, design = loader.config, loader.config.design
    layer, hidden = design.layers[index], config.hidden_size
    if rule := layer.recurrence:
        width = rule.value_heads * rule.value_dim
        out = loader.projection(width, Part("linear_attn.out_proj", hidden))
    else:
        width = config.heads * config.heads_of(layer)[1]
        out = loader.projection(width, Part("self_attn.o_proj", hidden), biased=design.output_bias)
    mlp = load_mlp(loader, layer)

    def then_norm(operation: Callable[..., Rows], module: str) -> Callable[..., Rows]:
        normalize = loader.norm(module)
        return lambda *arguments: normalize(operation(*arguments), None)

    if design.output_norms:
        out = then_norm(out, "post_attention_layernorm")
        mlp_norm = loader.norm("pre_feedforward_layernorm")
        mlp = then_norm(mlp, "post_feedforward_layernorm")
    else:
        mlp_norm = loader.norm("post_attention_layernorm")
    ending = load_ending(loader, index) if design.layer_scales else None
    return Layer(loader.norm("input_layernorm"), mixer, out, mlp_norm, mlp, ending)


def _rehearse(config: ModelConfig, adapters: Sequence[Adapter]) -> dict[str, Shape]:
    dry_run: Any = _DryRun()
    adaptations = Adaptations(adapters, zeros_like)
    _load(Loader(config, dry_run, dry_run, adaptations), max_context=0, positions=0, first_layer=0)
    adaptations.refuse_unused(harmless=idle_names(config.design))
    return dict(dry_run.shapes)


class _DryRun:
    """Parameters that only note their shapes, and a back end that ignores them."""

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}

    def floats(self, name: str, *shape: int) -> Floats:
        self.shapes[name] = shape
        return np.zeros((1,) * len(shape), np.float32)

    def matrix(self, name: str, outputs: int, inputs: int, rows: object) -> None:
        self.shapes[name] = outputs, inputs

    def mixture(self, router: Router, mlps: Iterable[Expert], *design: object) -> None:
        list(mlps)

    def __getattr__(self, operation: str) -> Callable[..., object]:
        return lambda *arguments, **options: (None, None)  # a pair, as vocabulary() returns
