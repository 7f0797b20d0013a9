"""Hands a Weight to the kernels, which copy it into the layout that they read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.backends.cpu import _kernels
from pagewarden_engine.checkpoint.weight import Coding, Weight
from pagewarden_engine.model.backend import Floats, Matrix


def pack(
    device: "_kernels.Device",
    matrices: Sequence[Matrix],
    up: Matrix | None = None,
    bias: Floats | None = None,
) -> "_kernels.Matrix":
    """Joins matrices of one layout top to bottom, a part at a time."""
    sample, outputs = matrices[0].sample, sum(each.shape[0] for each in matrices)
    if up and up.shape != (outputs, sample.shape[1]):
        raise ValueError("gate and up must have the same shape")
    order = None if sample.order is None else np.ascontiguousarray(sample.order, np.int32)
    layout = layout_of(sample)
    packed = _kernels.create_matrix(device, layout, order, _bytes(sample), outputs, bool(up), bias)
    for is_up, sources in enumerate((matrices, [up] if up else [])):
        done = 0
        for part in (part for source in sources for part in source.parts()):
            _kernels.fill(packed, _bytes(part), done, bool(is_up))
            done += part.shape[0]
    return packed


def layout_of(weight: Weight) -> tuple[str, str, int, int, bytes, int, int]:
    coding = weight.coding or Coding(weight.format, bits=0)
    zero = -min(coding.table) if coding.table else coding.zero
    return (
        weight.values.dtype.name,
        "float32" if weight.scales is None else weight.scales.dtype.name,
        coding.bits,
        zero,
        bytes(level + zero for level in coding.table),
        coding.block,
        coding.group,
    )


def _bytes(weight: Weight) -> tuple[NDArray[Any] | None, ...]:
    """Python's buffers know no bfloat16."""
    return tuple(
        None if each is None else np.ascontiguousarray(each).view(np.uint8)
        for each in weight.buffers
    )
