"""GPTQ and AWQ, whose qweight, qzeros and scales have a row for inputs and a column for outputs.

Any range of outputs is spread over the whole of qweight, so that is read once, still packed.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.checkpoint.quantized.bits import unpack, unpack_awq, words_for
from pagewarden_engine.checkpoint.quantized.matrix import (
    Contents,
    read_order,
    read_scales,
    stored_matrix,
    take_index,
)
from pagewarden_engine.checkpoint.quantized.module import Geometry, Module
from pagewarden_engine.checkpoint.quantized.settings import Quantization
from pagewarden_engine.checkpoint.safetensors_files import FLOAT_FORMATS
from pagewarden_engine.checkpoint.stored import Reader, StoredTensor

_PARTS = {"qweight", "qzeros", "scales"}


def gptq_matrix(module: Module, quantization: Quantization) -> StoredTensor | None:
    if _PARTS.isdisjoint(module.parts):
        return None
    codes, zeros = (module.take_matrix(part, ["I32"]) for part in ("qweight", "qzeros"))
    scales = module.take_matrix("scales", FLOAT_FORMATS)
    words, outputs = codes.shape
    fitting = set()
    for scheme in quantization.schemes:
        inputs, spare_bits = divmod(words * 32, scheme.bits)
        geometry = Geometry(outputs, inputs, scheme.bits, min(scheme.group or inputs, inputs))
        groups = geometry.scales[1]
        expected = 0, (groups, outputs), (groups, words_for(outputs, scheme.bits))
        if (spare_bits, scales.shape, zeros.shape) == expected:
            fitting.add(geometry)
    geometry = module.only(fitting, codes, zeros, scales)
    bits, inputs = geometry.bits, geometry.inputs
    index = take_index(module, "g_idx", geometry)

    def load(reader: Reader) -> Contents:
        packed = codes.read(reader)
        return Contents(
            lambda first, end: unpack(packed[:, first:end].T, bits, inputs),
            read_scales(scales, reader).T,
            _gptq_zeros(zeros.read(reader), bits, outputs, quantization.zeros_less_one).T,
            read_order(index, reader, geometry.group) if index else None,
        )

    return stored_matrix(f"gptq-int{bits}", geometry, [codes, zeros, scales], load)


def _gptq_zeros(words: NDArray[Any], bits: int, outputs: int, less_one: bool) -> NDArray[np.uint8]:
    if not less_one:
        return unpack(words, bits, outputs)
    if bits == 3:
        return np.asarray((unpack(words, bits, outputs) + 1) & 7, np.uint8)
    # GPTQModel subtracts the ones from whole words, so a zero point of 0 borrows from the next.
    ones = sum(1 << place for place in range(0, 32, bits))
    return unpack(words + ones, bits, outputs)


def awq_matrix(module: Module, quantization: Quantization) -> StoredTensor | None:
    if _PARTS.isdisjoint(module.parts):
        return None
    [scheme] = quantization.schemes
    codes = module.take_matrix("qweight", ["I32"])
    inputs, words = codes.shape
    geometry = Geometry(8 * words, inputs, scheme.bits, min(scheme.group or inputs, inputs))
    outputs, groups = geometry.scales
    zeros = module.take("qzeros", ["I32"], (groups, words))
    scales = module.take("scales", FLOAT_FORMATS, (groups, outputs))

    def load(reader: Reader) -> Contents:
        packed = codes.read(reader)
        return Contents(
            lambda first, end: unpack_awq(packed, first, end),
            read_scales(scales, reader).T,
            unpack_awq(zeros.read(reader), 0, outputs),
            None,
        )

    return stored_matrix("awq-int4", geometry, [codes, zeros, scales], load)
