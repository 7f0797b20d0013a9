"""A tensor that is still in its file, and the reader that fetches its bytes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray

from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.errors import StartupError

Shape = tuple[int, ...]

EMBEDDING = "model.embed_tokens.weight"
LAYER_EMBEDDINGS = "model.embed_tokens_per_layer.weight"
HEAD = "lm_head.weight"


class Reader:
    """Copies rather than maps, so a file can outgrow memory, or change, and crash nothing."""

    def __init__(self) -> None:
        self._hash = xxhash.xxh3_128()

    @property
    def digest(self) -> str:
        """Of all that it has read."""
        return self._hash.hexdigest()

    def read(self, path: Path, offset: int, size: int) -> NDArray[np.uint8]:
        try:
            data = np.fromfile(path, np.uint8, size, offset=offset)
        except OSError as error:
            raise StartupError(f"{path} cannot be read: {error.strerror}.") from None
        if len(data) < size:
            raise StartupError(f"{path} was cut short while it was being read.")
        self._hash.update(data.data)
        return data


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str  # as its file has it
    path: Path
    shape: Shape
    format: str  # one of FLOAT_TYPES, or what its users call it
    size: int  # bytes
    # Fetches a range of its rows. None if the format is not supported.
    read: Callable[[Reader, int, int], Weight] | None

    def rows(self, own: slice) -> "StoredTensor":
        """Some consecutive rows, as a tensor of their own."""
        top, bottom, _ = own.indices(self.shape[0])
        if (whole := self.read) is None or bottom - top == self.shape[0]:
            return self
        return replace(
            self,
            shape=(bottom - top, *self.shape[1:]),
            size=self.size * (bottom - top) // self.shape[0],
            read=lambda reader, first, end: whole(reader, top + first, top + end),
        )
