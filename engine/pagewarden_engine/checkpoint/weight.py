"""A matrix or a vector of the model, in the format that it is kept in."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
BLOCK = 32  # consecutive inputs of an output that share a scale


@dataclass(frozen=True, slots=True)
class Weight:
    values: NDArray[Any]  # [outputs, inputs]: floats, or int8 levels
    scales: NDArray[Any] | None = None  # of the levels: bfloat16, [outputs, blocks]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def format(self) -> str:
        return self.values.dtype.name

    def floats(self) -> NDArray[np.float32]:
        """A copy of the numbers that it stands for."""
        floats = self.values.astype(np.float32)
        if self.scales is not None:
            floats *= self.scales.astype(np.float32).repeat(BLOCK, 1)[:, : self.shape[1]]
        return floats

    def rows(self, part: slice) -> "Weight":
        return Weight(self.values[part], None if self.scales is None else self.scales[part])


def stack(parts: Iterable[Weight], outputs: int) -> Weight:
    """Joins weights of one format top to bottom, holding only one of them at a time."""
    whole, done = None, 0
    for part in parts:
        if part.shape[0] == outputs:
            return part
        buffers = [each for each in (part.values, part.scales) if each is not None]
        whole = whole or [np.empty((outputs, *each.shape[1:]), each.dtype) for each in buffers]
        for target, source in zip(whole, buffers, strict=True):
            target[done : done + len(source)] = source
        done += part.shape[0]
    assert whole
    return Weight(*whole)
