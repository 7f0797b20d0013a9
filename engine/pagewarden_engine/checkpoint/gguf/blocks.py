"""Unpacks GGUF's blocks into a Weight, without loss.

numpy is slow on short rows, so each field is first copied out of its blocks, as one opaque item a
block. The bit operations then run over one long row of wide words.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.checkpoint.weight import CROWDED_LEVELS, FLOAT_TYPES, MXFP4, Coding, Weight

Bytes = NDArray[np.uint8]

FLOAT_FORMATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def unpack(kind: str, data: Bytes) -> Weight:
    """The data has a row of bytes for each output."""
    if kind in FLOAT_FORMATS:
        return Weight(data.view(FLOAT_TYPES[FLOAT_FORMATS[kind]]))
    coding, decode = _TYPES[kind]
    buffers = {name: each.reshape(len(data), -1) for name, each in decode(data).items()}
    return Weight(coding=coding, **buffers)


def _fields(data: Bytes, *sizes: int) -> list[Bytes]:
    """Cuts every block into fields of these sizes, and gathers each field."""
    blocks = data.reshape(-1).view([("", f"V{size}") for size in sizes])
    return [blocks[f"f{index}"].copy().view(np.uint8) for index in range(len(sizes))]


def _spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """Gives each code a byte. A run of bytes has its first codes in the lowest bits, and so on."""
    width = math.gcd(run, 8)
    words = packed.view(f"u{width}")
    mask = int.from_bytes(bytes([2**bits - 1] * width))
    plane = np.empty_like(words)
    codes = np.empty((len(packed) // run, 8 // bits), f"V{run}")
    for index in range(8 // bits):
        shifted = np.right_shift(words, index * bits, out=plane) if index else words
        codes[:, index] = np.bitwise_and(shifted, mask, out=plane).view(codes.dtype)
    return codes.reshape(-1).view(np.uint8)


def _join(low: Bytes, bits: int, high: Bytes) -> Bytes:
    """Puts the high bits above so many low ones. Both arrays are spent."""
    words = high.view(np.uint64)
    words <<= np.uint64(bits)
    low |= high
    return low


def _five_bits(low: Bytes, high: Bytes) -> Bytes:
    return _join(_spread(low, 4, 16), 4, np.unpackbits(high, bitorder="little"))


def _signed_steps(low: Bytes, high: Bytes) -> NDArray[np.int8]:
    return _join(low, 4, high).view(np.int8) - np.int8(32)


def _half(field: Bytes) -> NDArray[np.float16]:
    return field.view(np.float16)


def _negated_half(field: Bytes) -> NDArray[np.float16]:
    return (field.view(np.uint16) ^ 0x8000).view(np.float16)


_Buffers = dict[str, Any]


def _q8_0(data: Bytes) -> _Buffers:
    scales, levels = _fields(data, 2, 32)
    levels ^= 0x80
    return {"values": levels, "scales": _half(scales)}


def _q4_0(data: Bytes) -> _Buffers:
    scales, codes = _fields(data, 2, 16)
    return {"values": _spread(codes, 4, 16), "scales": _half(scales)}


def _q4_1(data: Bytes) -> _Buffers:
    scales, offsets, codes = _fields(data, 2, 2, 16)
    values = _spread(codes, 4, 16)
    return {"values": values, "scales": _half(scales), "min_scales": _negated_half(offsets)}


def _q5_0(data: Bytes) -> _Buffers:
    scales, high, low = _fields(data, 2, 4, 16)
    return {"values": _five_bits(low, high), "scales": _half(scales)}


def _q5_1(data: Bytes) -> _Buffers:
    scales, offsets, high, low = _fields(data, 2, 2, 4, 16)
    values = _five_bits(low, high)
    return {"values": values, "scales": _half(scales), "min_scales": _negated_half(offsets)}


def _q2_k(data: Bytes) -> _Buffers:
    steps, codes, scales, min_scales = _fields(data, 16, 64, 2, 2)
    return {
        "values": _spread(codes, 2, 32),
        "scales": _half(scales),
        "steps": (steps & 15).view(np.int8),
        "min_scales": _half(min_scales),
        "min_steps": (steps >> 4).view(np.int8),
    }


def _q3_k(data: Bytes) -> _Buffers:
    high, low, low_steps, high_steps, scales = _fields(data, 32, 64, 8, 4, 2)
    return {
        "values": _join(_spread(low, 2, 32), 2, _spread(high, 1, 32)),
        "scales": _half(scales),
        "steps": _signed_steps(_spread(low_steps, 4, 8), _spread(high_steps, 2, 4)),
    }


def _q4_k(data: Bytes) -> _Buffers:
    *factors, codes = _fields(data, 2, 2, 4, 4, 4, 128)
    return {"values": _spread(codes, 4, 32), **_six_bit_factors(*factors)}


def _q5_k(data: Bytes) -> _Buffers:
    *factors, high, low = _fields(data, 2, 2, 4, 4, 4, 32, 128)
    values = _join(_spread(low, 4, 32), 4, _spread(high, 1, 32))
    return {"values": values, **_six_bit_factors(*factors)}


def _six_bit_factors(
    scales: Bytes, min_scales: Bytes, steps: Bytes, min_steps: Bytes, nibbles: Bytes
) -> _Buffers:
    """Four steps have a byte each, and lend its top two bits to the other four's nibbles."""

    def eight(first: Bytes, low: Bytes) -> NDArray[np.int8]:
        halves = first & 63, low | (first >> 6 << 4)
        return np.stack([half.view(np.uint32) for half in halves], axis=1).view(np.int8)

    return {
        "scales": _half(scales),
        "steps": eight(steps, nibbles & np.uint8(15)),
        "min_scales": _half(min_scales),
        "min_steps": eight(min_steps, nibbles >> np.uint8(4)),
    }


def _q6_k(data: Bytes) -> _Buffers:
    low, high, steps, scales = _fields(data, 128, 64, 16, 2)
    values = _join(_spread(low, 4, 64), 4, _spread(high, 2, 32))
    return {"values": values, "scales": _half(scales), "steps": steps.view(np.int8)}


def _iq4_xs(data: Bytes) -> _Buffers:
    scales, high_steps, low_steps, codes = _fields(data, 2, 2, 4, 128)
    steps = _signed_steps(_spread(low_steps, 4, 1), _spread(high_steps, 2, 1))
    return {"values": _spread(codes, 4, 16), "scales": _half(scales), "steps": steps}


def _mxfp4(data: Bytes) -> _Buffers:
    exponents, codes = _fields(data, 1, 16)
    scales = np.ldexp(np.float32(1), exponents.astype(np.int32) - 128)
    return {"values": _spread(codes, 4, 16), "scales": scales.astype(FLOAT_TYPES["bfloat16"])}


_TYPES: dict[str, tuple[Coding, Callable[[Bytes], _Buffers]]] = {
    coding.name: (coding, decode)
    for coding, decode in [
        (Coding("Q8_0", 8, zero=128), _q8_0),
        (Coding("Q4_0", 4, zero=8), _q4_0),
        (Coding("Q4_1", 4), _q4_1),
        (Coding("Q5_0", 5, zero=16), _q5_0),
        (Coding("Q5_1", 5), _q5_1),
        (Coding("Q2_K", 2, block=16, group=256), _q2_k),
        (Coding("Q3_K", 3, zero=4, block=16, group=256), _q3_k),
        (Coding("Q4_K", 4, group=256), _q4_k),
        (Coding("Q5_K", 5, group=256), _q5_k),
        (Coding("Q6_K", 6, zero=32, block=16, group=256), _q6_k),
        (Coding("IQ4_NL", 4, table=CROWDED_LEVELS), _q4_0),
        (Coding("IQ4_XS", 4, table=CROWDED_LEVELS, group=256), _iq4_xs),
        (MXFP4, _mxfp4),
    ]
}
