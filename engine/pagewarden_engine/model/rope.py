"""The angles of rotary position embedding."""

import math
from typing import assert_never

import torch

from pagewarden_engine.backends.interface import Rotary
from pagewarden_engine.checkpoint.config import LinearScaling, Llama3Scaling, RopeScaling


def rotary_table(
    head_dim: int, theta: float, scaling: RopeScaling | None, positions: int
) -> Rotary:
    # In float32 on purpose: that is the rounding that models see in training.
    frequencies = 1.0 / theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), _scale(frequencies, scaling))
    return Rotary(cos=angles.cos(), sin=angles.sin_())


def _scale(frequencies: torch.Tensor, scaling: RopeScaling | None) -> torch.Tensor:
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
        case _:
            assert_never(scaling)
