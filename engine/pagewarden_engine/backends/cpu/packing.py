"""Hands a Weight to the kernels, which copy it into the layout that they read."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.backends.cpu import _kernels
from pagewarden_engine.checkpoint.weight import Coding, Weight


def pack(
    device: "_kernels.Device",
    weight: Weight,
    up: Weight | None = None,
    bias: NDArray[np.float32] | None = None,
) -> "_kernels.Matrix":
    order = None if weight.order is None else np.ascontiguousarray(weight.order, np.int32)
    return _kernels.pack(
        device, layout_of(weight), order, _bytes(weight), _bytes(up) if up else None, bias
    )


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
