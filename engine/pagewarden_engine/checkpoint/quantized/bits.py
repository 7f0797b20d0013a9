"""Takes codes out of the 32-bit words that they are packed in."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# The nibble of an AWQ word that holds each of its eight outputs.
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)


def words_for(count: int, bits: int) -> int:
    return -(-count * bits // 32)


def unpack(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """Each row of words is a stream of `count` codes, lowest bits first."""
    stream = np.ascontiguousarray(words).view(np.uint8)
    if bits == 8:
        return stream[:, :count]
    # Eight codes take `bits` bytes. They go into 64 bits, where three halvings give each a byte.
    eights = -(-count // 8)
    spread: Any
    if bits == 3:
        stream = np.pad(stream, ((0, 0), (0, 3)))
        spread = sum(stream[:, n::3][:, :eights].astype(np.uint64) << 8 * n for n in range(3))
    else:
        spread = stream.view(f"<u{bits}").astype(np.uint64)
    for codes in (4, 2, 1):
        kept = sum((1 << codes * bits) - 1 << place for place in range(0, 64, 16 * codes))
        spread = spread & kept | (spread >> codes * bits & kept) << 8 * codes
    return np.asarray(spread).view(np.uint8)[:, :count]


def unpack_awq(words: NDArray[Any], first: int, end: int) -> NDArray[np.uint8]:
    """From [inputs, outputs / 8] to some rows of [outputs, inputs]."""
    columns = np.ascontiguousarray(words[:, first // 8 : words_for(end, 4)].T)
    codes = np.empty((len(columns), 8, len(words)), np.uint8)
    for output, nibble in enumerate(_AWQ_NIBBLES):
        codes[:, output] = columns >> 4 * nibble & 15
    return codes.reshape(-1, len(words))[first % 8 :][: end - first]
