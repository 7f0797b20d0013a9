"""The angles of rotary position embedding."""

import math
from typing import assert_never

import torch

from pagewarden_engine.checkpoint.rope import LinearScaling, Llama3Scaling, RopeScaling, YarnScaling
from pagewarden_engine.model.backend import Rotary


def rotary_table(
    head_dim: int, theta: float, scaling: RopeScaling | None, positions: int
) -> Rotary:
    # In float32 on purpose: that is the rounding that models see in training.
    frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    frequencies = _scale(frequencies, theta, scaling)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    amplitude = scaling.amplitude if isinstance(scaling, YarnScaling) else 1
    return Rotary(cos=angles.cos().mul_(amplitude), sin=angles.sin_().mul_(amplitude))


def _scale(frequencies: torch.Tensor, theta: float, scaling: RopeScaling | None) -> torch.Tensor:
    match scaling:
        case None:
            return frequencies
        case LinearScaling(factor):
            return frequencies / factor
        case Llama3Scaling(factor, low, high, original_context):
            # A pair that turned often within the original context keeps its speed, one that
            # turned seldom is slowed by the factor, and those between are blended.
            turns = original_context / (2 * math.pi / frequencies)
            kept = torch.where(turns >= high, 1, ((turns - low) / (high - low)).clamp(min=0))
            return (1 - kept) * frequencies / factor + kept * frequencies
        case YarnScaling(factor):
            slowed = _yarn_blend(len(frequencies), theta, scaling)
            return slowed * frequencies / factor + (1 - slowed) * frequencies
        case _:
            assert_never(scaling)


def _yarn_blend(pairs: int, theta: float, scaling: YarnScaling) -> torch.Tensor:
    """As llama3's blend, but linear in a pair's index: 0 keeps its speed, and 1 slows it fully."""

    def pair_with(turns: float) -> float:
        return pairs * (
            math.log(scaling.original_context / (2 * math.pi), theta) - math.log(turns, theta)
        )

    first, last = pair_with(scaling.fast_turns), pair_with(scaling.slow_turns)
    if scaling.whole_pairs:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return ((torch.arange(pairs) - first) / (last - first or 0.001)).clamp(0, 1)
