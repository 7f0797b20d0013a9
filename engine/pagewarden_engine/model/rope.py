"""The angles of rotary position embedding."""

import math
from collections.abc import Iterable
from dataclasses import astuple, replace
from typing import assert_never

import numpy as np

from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.rope import (
    LinearScaling,
    Llama3Scaling,
    LongScaling,
    PairScaling,
    ProportionalScaling,
    Rope,
    RopeScaling,
    YarnScaling,
)
from pagewarden_engine.model.backend import Floats, Rotary


def rotary_table(
    width: int, theta: float, scaling: RopeScaling | None, positions: int, max_context: int = 0
) -> Rotary:
    # In float32 on purpose: that is the rounding that models see in training.
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    periods = (theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = _scale(np.reciprocal(periods), theta, scaling, max_context)
    angles = np.outer(np.arange(positions, dtype=np.float32), frequencies)
    amplitude = scaling.amplitude if isinstance(scaling, YarnScaling | LongScaling) else 1
    cos, sin = (np.multiply(turn(angles), amplitude, dtype=np.float32) for turn in (np.cos, np.sin))
    return Rotary(cos, sin)


def layer_table(head_dim: int, rope: Rope | None, positions: int, max_context: int = 0) -> Rotary:
    """A layer without RoPE turns by no angle, so it needs no kernel of its own."""
    if not rope:
        shape = positions, head_dim // 2
        return Rotary(cos=np.ones(shape, np.float32), sin=np.zeros(shape, np.float32))
    table = rotary_table(rope.width or head_dim, rope.theta, rope.scaling, positions, max_context)
    if not (queries := rope.query_scaling):
        return table
    scales = 1 + queries.weight * np.log1p(np.arange(positions) // queries.period)
    return replace(table, query_scales=scales.astype(np.float32))


def table_bytes(models: Iterable[ModelConfig], positions: int) -> int:
    """Of all their layers' tables, which at a long context come to hundreds of MiB."""
    row_bytes = 0
    for model in models:
        attending = (layer for layer in model.design.layers if not layer.recurrence)
        for head_dim, rope in {(model.heads_of(layer)[1], layer.rope) for layer in attending}:
            row = astuple(layer_table(head_dim, rope, positions=1))
            row_bytes += sum(part.nbytes for part in row if part is not None)
    return positions * row_bytes


def _scale(
    frequencies: Floats, theta: float, scaling: RopeScaling | None, max_context: int
) -> Floats:
    match scaling:
        case None:
            return frequencies
        case LinearScaling(factor):
            return frequencies / factor
        case PairScaling(factors):
            return np.asarray(frequencies / np.array(factors, np.float32), np.float32)
        case LongScaling(short, long, original_context):
            # Not by a sequence's length, because a key in the cache is never turned again.
            factors = long if max_context > original_context else short
            return np.asarray(frequencies / np.array(factors, np.float32), np.float32)
        case ProportionalScaling(share, factor):
            turning = np.arange(len(frequencies)) < int(share * len(frequencies))
            return np.where(turning, frequencies / factor, np.float32(0))
        case Llama3Scaling(factor, low, high, original_context):
            # A pair that turned often within the original context keeps its speed, one that
            # turned seldom is slowed by the factor, and those between are blended.
            turns = original_context / (2 * math.pi / frequencies)
            kept = np.where(turns >= high, 1, ((turns - low) / (high - low or 1)).clip(0))
            return _blend(frequencies, factor, kept)
        case YarnScaling(factor):
            return _blend(frequencies, factor, 1 - _yarn_blend(len(frequencies), theta, scaling))
        case _:
            assert_never(scaling)


def _blend(frequencies: Floats, factor: float, kept: Floats) -> Floats:
    blended: Floats = (1 - kept) * frequencies / factor + kept * frequencies
    return blended


def _yarn_blend(pairs: int, theta: float, scaling: YarnScaling) -> Floats:
    """As llama3's blend, but linear in a pair's index: 0 keeps its speed, and 1 slows it fully."""

    def pair_with(turns: float) -> float:
        return pairs * (
            math.log(scaling.original_context / (2 * math.pi), theta) - math.log(turns, theta)
        )

    first, last = pair_with(scaling.fast_turns), pair_with(scaling.slow_turns)
    if scaling.whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return ((np.arange(pairs, dtype=np.float32) - first) / (last - first or 0.001)).clip(0, 1)
