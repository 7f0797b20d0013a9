"""Rounds a matrix to int8, in groups of consecutive inputs that share a scale."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

GROUP = 32  # the kernels' kScaleGroup
_WEIGHTS_AT_ONCE = 1 << 17  # their float32 copy stays in cache


def quantize(weight: torch.Tensor) -> tuple[NDArray[np.int8], NDArray[np.int16]]:
    """Returns levels, [outputs, inputs], and the bits of bfloat16 scales, [outputs, groups].

    Each weight is within half a scale of level * scale. A group that is not finite keeps a scale
    that is not, so a broken checkpoint fails as it does unquantized.
    """
    outputs, inputs = weight.shape
    groups = -(-inputs // GROUP)
    levels = torch.empty((outputs, inputs), dtype=torch.int8)
    scales = torch.empty((outputs, groups), dtype=torch.bfloat16)
    step = max(1, _WEIGHTS_AT_ONCE // inputs)
    for first in range(0, outputs, step):
        rows = slice(first, first + step)
        padded = functional.pad(weight[rows].detach().float(), (0, -inputs % GROUP))
        grouped = padded.reshape(-1, groups, GROUP)
        # bfloat16 may round a scale down by 1 part in 257, which leaves the peak below 127.5.
        scales[rows] = (grouped.abs().amax(2) / 127).clamp_(min=torch.finfo(torch.bfloat16).tiny)
        levels[rows] = (grouped / scales[rows, :, None].float()).round_().flatten(1)[:, :inputs]
    return levels.numpy(), scales.view(torch.int16).numpy()
