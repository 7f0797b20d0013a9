"""Reads a tensor's rows, and undoes what the converter did to them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.checkpoint.design import DeltaRule
from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.gguf.blocks import unpack
from pagewarden_engine.checkpoint.gguf.header import Entry
from pagewarden_engine.checkpoint.stored import Reader, Shape
from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.errors import StartupError

Indices = NDArray[np.integer[Any]]
Places = Callable[[Indices], Indices]  # where the file has each of the decoder's rows or columns


def adjacent_pairs(head_dim: int) -> Places:
    """A file has RoPE's pairs side by side, and the decoder has them half a head apart."""

    def places(rows: Indices) -> Indices:
        half, pair = np.divmod(rows % head_dim, head_dim // 2)
        return np.asarray(rows - rows % head_dim + 2 * pair + half)

    return places


def tiled_heads(rule: DeltaRule, width: int, start: int = 0) -> Places:
    """From `start` on, a file has each key head's first value head, then each one's second."""

    def places(rows: Indices) -> Indices:
        head, within = np.divmod(rows - start, width)
        key_head, taker = np.divmod(head, rule.value_heads // rule.key_heads)
        moved = start + (taker * rule.key_heads + key_head) * width + within
        return np.where(rows < start, rows, moved)

    return places


def alternate_runs(length: int, which: int) -> Places:
    """Every other run of so many rows, from the first run (0) or the second (1)."""
    return lambda rows: rows + (rows // length + which) * length


@dataclass(frozen=True, slots=True)
class View:
    """One of the decoder's tensors, within one of the file's."""

    entry: Entry
    shape: Shape
    rows: Places | None = None
    columns: Places | None = None
    negated_exponents: bool = False  # the file has -exp(x) for the decoder's x

    def read(self, reader: Reader, first: int, end: int) -> Weight:
        weight = unpack(self.entry.type.name, self._bytes(reader, first, end))
        scales = weight.scales, weight.min_scales
        if not all(each is None or np.isfinite(each).all() for each in scales):
            raise self._damage("a scale that is not finite")
        if len(self.shape) != 2:
            weight = Weight(weight.floats().reshape(-1, *self.shape[1:]))
        if self.negated_exponents:
            if not (weight.values <= 0).all():
                raise self._damage("a rate of decay that is not negative")
            with np.errstate(divide="ignore"):
                return Weight(np.log(-weight.values))
        return self._with_columns(weight, self.columns) if self.columns else weight

    def _bytes(self, reader: Reader, first: int, end: int) -> NDArray[np.uint8]:
        entry, row_size = self.entry, self.entry.size // self.entry.shape[0]
        places = self.rows(np.arange(first, end)) if self.rows else None
        if places is not None:
            first, end = int(places.min()), int(places.max()) + 1
        data = reader.read(entry.path, entry.offset + first * row_size, (end - first) * row_size)
        data = data.reshape(-1, row_size)
        return data if places is None else data[places - first]

    def _with_columns(self, weight: Weight, columns: Places) -> Weight:
        places = columns(np.arange(self.shape[1]))
        if weight.coding:  # Its scales may span several heads, so the inputs move instead.
            return replace(weight, order=places.argsort().astype(np.int32))
        return Weight(weight.values.take(places, axis=1))

    def _damage(self, problem: str) -> StartupError:
        return StartupError(
            f"{self.entry.path} is damaged: the tensor {quote(self.entry.name)} has {problem}. "
            "Copy or download it again."
        )
