"""Rounds a matrix to int8, in blocks of consecutive inputs that share a scale."""

import numpy as np

from pagewarden_engine.checkpoint.weight import BLOCK, FLOAT_TYPES, Weight

BITS_A_WEIGHT = 8 + 16 / BLOCK


@np.errstate(invalid="ignore")
def quantize(weight: Weight) -> Weight:
    """Each weight is within half a scale of level * scale.

    A block that is not finite keeps a scale that is not, so a broken checkpoint fails as it does
    unquantized.
    """
    outputs, inputs = weight.shape
    blocks = np.pad(weight.floats(), ((0, 0), (0, -inputs % BLOCK))).reshape(outputs, -1, BLOCK)
    peaks = np.maximum(np.abs(blocks).max(2) / 127, np.finfo(np.float32).tiny)
    # bfloat16 may round a scale down by 1 part in 257, which leaves the peak below 127.5.
    scales = peaks.astype(FLOAT_TYPES["bfloat16"])
    levels = np.rint(blocks / scales.astype(np.float32)[:, :, None]).astype(np.int8)
    return Weight(levels.reshape(outputs, -1)[:, :inputs], scales)
