"""Compares a back end with the reference, on a small random model with the real model's heads."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pagewarden_engine.backends.cuda.device import CaptureError, Gpu
from pagewarden_engine.backends.cuda.graphs import DecodeGraphs, GraphShape
from pagewarden_engine.backends.reference import ReferenceBackend
from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.design import LayerDesign
from pagewarden_engine.checkpoint.weight import FLOAT_TYPES, Weight
from pagewarden_engine.model.backend import AttentionSpec, Backend, Floats, StepLayout
from pagewarden_engine.model.decoder import Decoder, Layer, chain
from pagewarden_engine.model.rope import layer_table
from pagewarden_engine.protocol.cache import CacheSpec

# Of the worst row of logits, as a share of its length. Rounding to bfloat16 gives about 0.02.
TOLERANCE = 0.08

_VOCABULARY, _HIDDEN, _INTERMEDIATE = 256, 256, 384
_SHORTEST, _LONGEST = 24, 1100  # tokens of context; the longest spans several splits of the keys
_SEQUENCES = 4


def find_mismatch(
    gpu: Gpu,
    backend: Backend[Any, Any],
    model: ModelConfig,
    dtype: torch.dtype,
    page_size: int,
    max_context: int,
) -> str | None:
    """Says how a fresh back end differs from the reference, if it does. This uses it up."""
    window = max(max_context, _SHORTEST)
    context = min(window, max(_LONGEST, page_size + _SHORTEST))
    reference = ReferenceBackend(gpu.device, dtype)
    kinds = _layer_kinds(model, context)
    decoder = _random_decoder(backend, model, kinds, dtype, context)
    oracle = _random_decoder(reference, model, kinds, dtype, context)
    cache = CacheSpec(page_size, 1 + len(kinds), model.kv_heads, model.head_dim)
    pages = _SEQUENCES * cache.entries_for(context)
    for each in (backend, reference):
        each.allocate_pool(cache, pages + 1)

    graphs = None
    with contextlib.suppress(CaptureError):  # the real model's capture reports it
        shape = GraphShape([_SEQUENCES], cache, window, _VOCABULARY, spare_page=pages)
        graphs = DecodeGraphs(gpu, decoder.forward, shape)

    for name, layout in _steps(context, cache):
        if graphs and graphs.covers(layout):
            name, logits = f"{name} replayed as a graph", graphs.run(layout)
        else:
            logits = decoder.forward(backend.prepare(layout))
        expected = oracle.forward(reference.prepare(layout))
        error = float(((logits - expected).norm(dim=1) / expected.norm(dim=1)).max())
        if not error <= TOLERANCE:  # a NaN fails too
            return f"its logits are {error:.0%} off the reference's in {name}"
    return None


def _steps(context: int, cache: CacheSpec) -> Iterator[tuple[str, StepLayout]]:
    random = np.random.default_rng(0)
    width, page_size = cache.entries_for(context), cache.page_size
    tables = random.permutation(_SEQUENCES * width).astype(np.int32).reshape(_SEQUENCES, width)
    long, short, single, follower = range(_SEQUENCES)
    prompt = context - 8
    shared = prompt // page_size
    tables[follower, :shared] = tables[long, :shared]
    cached = np.zeros(_SEQUENCES, np.int32)
    cached[follower] = shared * page_size

    for name, spans in [
        ("a ragged prefill", {long: prompt, short: 5, single: 1}),
        ("a mixed step with a prefix hit", {short: 1, long: 6, follower: 3, single: 1}),
        ("a full decode step", {long: 1, short: 1, follower: 1, single: 1}),
        ("a padded decode step", {follower: 1, long: 1}),
    ]:
        sequences, lengths = list(spans), np.array(list(spans.values()), np.int32)
        tokens = random.integers(_VOCABULARY, size=int(lengths.sum()), dtype=np.int32)
        every_row = np.arange(len(tokens), dtype=np.int32)
        yield name, StepLayout(tokens, cached[sequences], lengths, tables[sequences], every_row)
        cached[sequences] += lengths


def _layer_kinds(model: ModelConfig, context: int) -> list[LayerDesign]:
    """One layer of each kind, with a window that the context outruns.

    Experts are left out, because rounding changes a close choice between them. They are made of
    a plain MLP's operations, and the reference mixes them with the same code.
    """
    kinds = (
        LayerDesign(layer.rope, layer.window and min(layer.window, context * 2 // 3))
        for layer in model.design.layers
    )
    return list(dict.fromkeys(kinds))


def _random_decoder(
    backend: Backend[Any, Any],
    model: ModelConfig,
    kinds: list[LayerDesign],
    dtype: torch.dtype,
    context: int,
) -> Decoder[Any, Any]:
    """Its layers use the pool from the second on. Every call makes the same weights."""
    random = np.random.default_rng(0)

    def noise(*shape: int, size: float) -> Floats:
        return random.standard_normal(shape, np.float32) * size

    def matrix(outputs: int, inputs: int, gain: float = 1.0) -> Weight:
        stored = FLOAT_TYPES[str(dtype).removeprefix("torch.")]
        return Weight(noise(outputs, inputs, size=gain * inputs**-0.5).astype(stored))

    def norm() -> Any:
        return backend.add_norm(1 + noise(_HIDDEN, size=0.2), model.norm_eps)

    def layer(index: int, kind: LayerDesign) -> Layer[Any, Any]:
        attention_norm = norm()
        # The gains make attention sharp, so that one wrong key among many changes the logits.
        qkv = backend.linear(
            [matrix(qkv_width, _HIDDEN, gain=1.5)],
            noise(qkv_width, size=0.3) if design.qkv_bias else None,
        )
        if design.head_norms:
            gains = 1.5 + noise(heads + kv_heads, head_dim, size=0.2)
            qkv = chain(qkv, backend.head_norm(gains, model.norm_eps))
        rotary = layer_table(head_dim, kind.rope, context)
        spec = AttentionSpec(index, heads, kv_heads, head_dim, head_dim**-0.5, rotary, kind.window)
        return Layer(
            attention_norm=attention_norm,
            qkv=qkv,
            attention=backend.attention(spec),
            attention_out=backend.linear([matrix(_HIDDEN, heads * head_dim)], None),
            mlp_norm=norm(),
            mlp=chain(
                backend.gated_linear(
                    matrix(_INTERMEDIATE, _HIDDEN),
                    matrix(_INTERMEDIATE, _HIDDEN),
                    design.activation,
                ),
                backend.linear([matrix(_HIDDEN, _INTERMEDIATE)], None),
            ),
        )

    design, heads, kv_heads, head_dim = model.design, model.heads, model.kv_heads, model.head_dim
    qkv_width = (heads + 2 * kv_heads) * head_dim
    embed, logits = backend.vocabulary(
        matrix(_VOCABULARY, _HIDDEN, gain=8), matrix(_VOCABULARY, _HIDDEN)
    )
    layers = tuple(layer(index, kind) for index, kind in enumerate(kinds, start=1))
    return Decoder(embed, layers, norm(), logits, backend.wanted)
