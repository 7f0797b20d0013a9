"""Reads a checkpoint's tensors, strictly: each one is there, as expected, and nothing else is."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.interface import Checkpoint
from pagewarden_engine.checkpoint.stored import EMBEDDING, HEAD, Reader, Shape, StoredTensor
from pagewarden_engine.checkpoint.weight import FLOAT_TYPES, Weight, stack
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.decoder import parameter_shapes
from pagewarden_engine.model.quantization import BITS_A_WEIGHT, quantize

_WEIGHTS_AT_ONCE = 1 << 18  # their copies stay in the processor's cache


class Weights:
    """A checkpoint's tensors, as the flags want them. All are checked before any is read.

    The dtype may be "auto", for each tensor's own. Progress is (bytes read, bytes in all).
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        dtype: str = "auto",
        quantize: str = "none",
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        expected = parameter_shapes(checkpoint.config)
        self._tensors = _match(checkpoint.name, expected, checkpoint.tensors())
        self._dtype = FLOAT_TYPES.get(dtype)
        self._quantized = quantize != "none"
        self._on_progress = on_progress
        self._reader = Reader()
        self._total = sum(tensor.size for tensor in self._tensors.values())
        self._done = 0

    @property
    def digest(self) -> str:
        """Of what has been read."""
        return self._reader.digest

    @property
    def loaded_size(self) -> int:
        """Bytes that they take once they are loaded."""
        sizes = [math.prod(tensor.shape) for tensor in self._tensors.values()]
        if self._quantized:
            return int(sum(sizes) * BITS_A_WEIGHT / 8)
        return sum(sizes) * self._dtype.itemsize if self._dtype else self._total

    def matrix(self, name: str, outputs: int, inputs: int) -> Weight:
        parts = self._read(name)
        return stack(map(quantize, parts) if self._quantized else parts, outputs)

    def floats(self, name: str, *shape: int) -> NDArray[np.float32]:
        return stack(self._read(name), shape[0]).floats()

    def _read(self, name: str) -> Iterator[Weight]:
        tensor = self._tensors[name]
        self._done += tensor.size
        self._on_progress(self._done, self._total)
        for part in _parts(tensor, self._reader):
            yield self._convert(name, part)

    @np.errstate(over="ignore")
    def _convert(self, name: str, weight: Weight) -> Weight:
        if self._dtype is None or self._dtype == weight.values.dtype:
            return weight
        values = weight.floats().astype(self._dtype, copy=False)
        if self._dtype == np.float16 and np.isinf(values).any():
            raise StartupError(f"{name} has values too large for float16. Use --dtype auto.")
        return Weight(values)


def _parts(tensor: StoredTensor, reader: Reader) -> Iterator[Weight]:
    assert tensor.read
    rows, step = tensor.shape[0], max(_WEIGHTS_AT_ONCE // math.prod(tensor.shape[1:]), 1)
    for first in range(0, rows, step):
        yield tensor.read(reader, first, min(first + step, rows))


def _match(
    model: str, expected: Mapping[str, Shape], found: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    matched: dict[str, StoredTensor] = {}
    for name, shape in expected.items():
        tensor = found.pop(name, None)
        if tensor is None and name == EMBEDDING and HEAD not in expected:
            tensor = found.pop(HEAD, None)  # a tied pair may be saved under either name
        if tensor is None:
            hint = ", and config.json does not set tie_word_embeddings" if name == HEAD else ""
            raise StartupError(f"{model} lacks the tensor {name}{hint}.")
        if tensor.read is None:
            raise StartupError(
                f"{tensor.path}: {name} has type {tensor.format}, but only bfloat16, float16 "
                "and float32 weights are supported."
            )
        if tensor.shape != shape:
            raise StartupError(
                f"{tensor.path}: {name} has shape {quote(tensor.shape)}, but the model's settings "
                f"call for {quote(shape)}."
            )
        matched[name] = tensor

    spare_head = found.pop(HEAD, None)
    if found:
        more = f" and {len(found) - 1} more" if len(found) > 1 else ""
        raise StartupError(
            f"{model} has the tensor {quote(found[min(found)].name)}{more}, which the model's "
            "settings have no place for."
        )
    if spare_head and not _are_equal(spare_head, matched[EMBEDDING]):
        raise StartupError(
            f"{model}: config.json sets tie_word_embeddings, but {HEAD} differs from {EMBEDDING}. "
            "Set it to false to use the stored head."
        )
    return matched


def _are_equal(first: StoredTensor, second: StoredTensor) -> bool:
    if first.read is None or first.shape != second.shape:
        return False
    pairs = zip(_parts(first, Reader()), _parts(second, Reader()), strict=True)
    return all(np.array_equal(one.floats(), other.floats()) for one, other in pairs)
