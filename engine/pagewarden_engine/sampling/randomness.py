"""Random numbers with no state: each is a hash of a seed, a choice and a position."""

import numpy as np
from numpy.typing import NDArray

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = (
    (np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)),
    (np.uint64(27), np.uint64(0x94D049BB133111EB)),
)
_LAST_SHIFT = np.uint64(31)
_PAIR = np.arange(2, dtype=np.uint64)


def uniform_pairs(
    seeds: NDArray[np.uint64], choices: NDArray[np.int32], positions: NDArray[np.int32]
) -> NDArray[np.float64]:
    """Returns [draws, 2] independent numbers in [0, 1).

    They are the outputs of a SplitMix64 generator, which can jump to any place in its sequence. The
    seed is hashed first, so that related seeds do not give shifted copies of one sequence.
    """
    places = choices.astype(np.uint64) << 32 | positions.astype(np.uint64) << 1
    states = _mix(seeds + _GOLDEN_GAMMA)[:, None] + (places[:, None] | _PAIR) * _GOLDEN_GAMMA
    return (_mix(states) >> 11).astype(np.float64) * 2.0**-53


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for shift, multiplier in _ROUNDS:
        bits = (bits ^ bits >> shift) * multiplier
    return bits ^ bits >> _LAST_SHIFT
