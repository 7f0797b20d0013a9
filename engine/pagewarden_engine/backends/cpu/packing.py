"""Hands a Weight to the kernels, which copy it into the layout that they read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.backends.cpu import _kernels
from pagewarden_engine.checkpoint.weight import FLOAT_TYPES, Coding, Weight
from pagewarden_engine.model.backend import Floats, Matrix

_STRIP = 16  # outputs of an adapter's factor that lie side by side


def pack(
    device: "_kernels.Device",
    matrices: Sequence[Matrix],
    up: Matrix | None = None,
    bias: Floats | None = None,
) -> "_kernels.Matrix":
    """Joins matrices of one layout top to bottom, a part at a time. Any up's bias comes last."""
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


def pack_gated(
    device: "_kernels.Device", gate: Matrix, up: Matrix, biases: tuple[Floats, Floats] | None = None
) -> "tuple[_kernels.Matrix, _kernels.Matrix | None]":
    """The gate with the up in it, or if their layouts differ, each of them."""
    if gate.sample.layout == up.sample.layout:
        return pack(device, [gate], up, None if biases is None else np.concatenate(biases)), None
    gate_bias, up_bias = biases or (None, None)
    return pack(device, [gate], bias=gate_bias), pack(device, [up], bias=up_bias)


def strips(factor: Floats) -> "_kernels.Factor":
    """An adapter's factor, as [strips, inputs, _STRIP]."""
    outputs, inputs = factor.shape
    padded = narrowest(np.pad(factor, ((0, -outputs % _STRIP), (0, 0))))
    count = len(padded) // _STRIP
    turned = np.ascontiguousarray(padded.reshape(count, _STRIP, inputs).transpose(0, 2, 1))
    return turned.dtype.name, turned.reshape(count, inputs * _STRIP).view(np.uint8), outputs


def narrowest(values: Floats) -> NDArray[Any]:
    """In 16 bits if that loses nothing, as when they were stored so. Half as much is then read."""
    for name in ("bfloat16", "float16"):
        with np.errstate(over="ignore"):
            narrowed = values.astype(FLOAT_TYPES[name])
        if np.array_equal(narrowed.astype(np.float32), values):
            return narrowed
    return values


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
