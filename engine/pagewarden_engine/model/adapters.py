"""LoRA adapters' pairs of factors, by the matrix that each adapts."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pagewarden_engine.checkpoint.adapter import Adapter
from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.tensor_names import unfused
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.backend import Floats

Factors = dict[str, tuple[Floats, Floats]]  # by the base's tensor: down and up


def zeros_like(adapter: Adapter) -> Factors:
    """Factors of its shapes, which take no reading and no memory."""
    zero = np.float32(0)
    return {
        name: (np.broadcast_to(zero, (rank, inputs)), np.broadcast_to(zero, (outputs, rank)))
        for name, (outputs, rank, inputs) in adapter.shapes().items()
    }


class _Pair(NamedTuple):
    adapter: int
    down: Floats
    up: Floats
    origin: str  # for an error message


class Adaptations:
    def __init__(self, adapters: Sequence[Adapter], read: Callable[[Adapter], Factors]) -> None:
        self._pairs: dict[str, list[_Pair]] = {}
        for number, adapter in enumerate(adapters, start=1):
            for stored, (down, up) in read(adapter).items():
                origin = f"The adapter {quote(adapter.name)} adapts {quote(stored)}"
                for name, rows in unfused(stored, len(up)):
                    self._pairs.setdefault(name, []).append(_Pair(number, down, up[rows], origin))
        self._unused = set(self._pairs)

    def take(self, name: str, outputs: int, inputs: int) -> list[tuple[int, Floats, Floats]]:
        """Each adapter's number, down and up for the matrix."""
        self._unused.discard(name)
        pairs = self._pairs.get(name, [])
        for _, down, up, origin in pairs:
            if (down.shape, up.shape) != ((len(down), inputs), (outputs, len(down))):
                raise StartupError(
                    f"{origin} with factors of shapes {quote(up.shape)} and {quote(down.shape)}, "
                    f"but the model's matrix is {quote((outputs, inputs))}. Was it made for "
                    "another model?"
                )
        return [(pair.adapter, pair.down, pair.up) for pair in pairs]

    def refuse_unused(self, harmless: Iterable[str]) -> None:
        if unused := self._unused.difference(harmless):
            raise StartupError(
                f"{self._pairs[min(unused)][0].origin}, which is not a projection of this "
                "model. Embeddings, experts and routers cannot be adapted."
            )
