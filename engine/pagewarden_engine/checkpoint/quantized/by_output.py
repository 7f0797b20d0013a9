"""compressed-tensors and FP8, whose tensors have a row for each output, as unquantized ones do."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.checkpoint.quantized.bits import unpack, words_for
from pagewarden_engine.checkpoint.quantized.matrix import (
    Contents,
    read_order,
    read_scales,
    stored_matrix,
    take_index,
)
from pagewarden_engine.checkpoint.quantized.module import Geometry, Module
from pagewarden_engine.checkpoint.quantized.settings import Quantization
from pagewarden_engine.checkpoint.safetensors_files import FLOAT_FORMATS, FileTensor
from pagewarden_engine.checkpoint.stored import Reader, Shape, StoredTensor

_FLOAT8 = "F8_E4M3"
_PARTS = {"weight_packed", "weight_scale", "weight_scale_inv"}


def scaled_matrix(module: Module, quantization: Quantization) -> StoredTensor | None:
    plain = module.parts.get("weight")
    if _PARTS.isdisjoint(module.parts) and not (plain and plain.type in ("I8", _FLOAT8)):
        return None
    if module.parts.keys() & {"weight_packed", "weight_shape"}:
        codes = module.take_matrix("weight_packed", ["I32"])
        shape = _stated_shape(module.take("weight_shape", ["I64", "I32"], (2,)))
    else:
        codes = module.take_matrix("weight", [_FLOAT8, "I8"])
        shape = codes.shape
    # The inverse is of what the weights were multiplied by, so it is a scale like any other.
    inverse = "weight_scale_inv" in module.parts
    scales = module.take("weight_scale_inv" if inverse else "weight_scale", FLOAT_FORMATS)
    geometry, needs_zeros = _fit(module, quantization, shape, codes, scales)
    tensors = [codes, scales]

    zeros = None
    if needs_zeros or "weight_zero_point" in module.parts:
        tensors.append(zeros := _take_zeros(module, codes, scales, geometry))
    index = take_index(module, "weight_g_idx", geometry)

    def load(reader: Reader) -> Contents:
        return Contents(
            lambda first, end: _values(codes, codes.read_rows(reader, first, end), geometry),
            read_scales(scales, reader).reshape(geometry.scales),
            _zeros(zeros, reader, geometry) if zeros else None,
            read_order(index, reader, geometry.group) if index else None,
        )

    name = "fp8" if codes.type == _FLOAT8 else f"compressed-tensors-int{geometry.bits}"
    return stored_matrix(name, geometry, tensors, load)


def _stated_shape(tensor: FileTensor) -> Shape:
    # It only finds its place among the checked shapes, so the weights' digest can do without it.
    shape = tuple(tensor.read(Reader()).tolist())
    if min(shape) < 1:
        raise tensor.refusal(f"holds {list(shape)}, which is no shape")
    return shape


def _fit(
    module: Module, quantization: Quantization, shape: Shape, codes: FileTensor, scales: FileTensor
) -> tuple[Geometry, bool]:
    """Also says whether every scheme that fits has zero points."""
    outputs, inputs = shape
    grid = (*scales.shape, 1, 1)[: max(len(scales.shape), 2)]  # a lone scale may have no axes
    fitting, needs_zeros = set(), True
    for scheme in quantization.schemes:
        group, rows = min(scheme.group or inputs, inputs), min(scheme.rows or outputs, outputs)
        geometry = Geometry(outputs, inputs, scheme.bits, group, rows)
        width = words_for(inputs, scheme.bits) if codes.type == "I32" else inputs
        expected = scheme.float8, (outputs, width), geometry.scales
        if (codes.type == _FLOAT8, codes.shape, grid) == expected:
            fitting.add(geometry)
            needs_zeros &= scheme.needs_zero_points
    return module.only(fitting, codes, scales), needs_zeros


def _take_zeros(
    module: Module, codes: FileTensor, scales: FileTensor, geometry: Geometry
) -> FileTensor:
    part = "weight_zero_point"
    if codes.type == _FLOAT8:
        return module.take(part, [_FLOAT8], scales.shape)
    if part in module.parts and module.parts[part].type == "I32":
        rows, groups = geometry.scales
        return module.take(part, ["I32"], (words_for(rows, geometry.bits), groups))
    return module.take(part, ["I8"], scales.shape)


def _values(tensor: FileTensor, stored: NDArray[Any], geometry: Geometry) -> NDArray[Any]:
    if tensor.type == "I32":
        return unpack(stored, geometry.bits, geometry.inputs)
    if tensor.type == "I8":
        return _codes(tensor, stored, geometry.bits)
    if (stored.view(np.uint8) & 127).max() == 127:
        raise tensor.refusal("has a weight that is not a number")
    return stored


def _zeros(tensor: FileTensor, reader: Reader, geometry: Geometry) -> NDArray[np.uint8] | None:
    stored = tensor.read(reader)
    if tensor.type == "I32":
        return unpack(stored.T, geometry.bits, geometry.scales[0]).T
    if tensor.type == "I8":
        return _codes(tensor, stored.reshape(geometry.scales), geometry.bits)
    if stored.any():
        raise tensor.refusal("is not all zeros, as those of FP8 weights must be")
    return None


def _codes(tensor: FileTensor, levels: NDArray[np.int8], bits: int) -> NDArray[np.uint8]:
    codes = levels.view(np.uint8) + (1 << bits - 1)
    if int(codes.max()) >> bits:
        raise tensor.refusal(f"has a value that does not fit {bits} bits")
    return codes
