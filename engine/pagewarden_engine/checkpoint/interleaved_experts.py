"""gpt-oss's experts, which are stacked, with the outputs of gate and up taking turns."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.checkpoint.design import MOST_EXPERTS
from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.safetensors_files import FLOAT_FORMATS, FileTensor
from pagewarden_engine.checkpoint.stored import Reader, Shape, StoredTensor
from pagewarden_engine.checkpoint.tensor_names import STACKS, renamed
from pagewarden_engine.checkpoint.weight import BLOCK, FLOAT_TYPES, MXFP4, Weight

_Load = Callable[[Reader], Weight]  # one expert's whole stack, a row for each output
_NOT_A_NUMBER = 255  # among MXFP4's exponents


def split_experts(
    tensors: list[FileTensor],
) -> tuple[list[tuple[str, StoredTensor]], list[FileTensor]]:
    """Each expert's matrices and biases, by the decoder's names, and the other tensors."""
    others = {tensor.name: tensor for tensor in tensors}
    found: list[tuple[str, StoredTensor]] = []
    for tensor in tensors:
        stack = tensor.part.removesuffix("_blocks").removesuffix("_bias")
        if stack not in STACKS:
            continue
        del others[tensor.name]
        if not 0 < len(tensor.shape) <= 4 or tensor.shape[0] > MOST_EXPERTS or not tensor.size:
            raise tensor.refusal(f"has shape {quote(tensor.shape)}, which is no stack of experts")
        if tensor.part.endswith("_blocks"):
            scales = others.pop(tensor.name.removesuffix("blocks") + "scales", None)
            found += _of_mxfp4(tensor, scales, stack)
        else:
            found += _of_floats(tensor, stack)
    return found, list(others.values())


def _of_floats(tensor: FileTensor, stack: str) -> Iterator[tuple[str, StoredTensor]]:
    """Unquantized matrices are stored with a row for each input."""

    def load(expert: int, reader: Reader) -> Weight:
        return Weight(tensor.read_rows(reader, expert, expert + 1)[0].T)

    if tensor.type not in FLOAT_FORMATS or len(tensor.shape) < 2:
        raise tensor.refusal(f"has type {tensor.type} and shape {quote(tensor.shape)}")
    return _each(tensor, stack, tensor.shape[:0:-1], FLOAT_FORMATS[tensor.type], tensor.size, load)


def _of_mxfp4(
    blocks: FileTensor, scales: FileTensor | None, stack: str
) -> Iterator[tuple[str, StoredTensor]]:
    if blocks.type != "U8" or blocks.shape[3:] != (BLOCK // 2,):
        raise blocks.refusal(f"must be U8 of shape [experts, outputs, blocks, {BLOCK // 2}]")
    if scales is None or (scales.type, scales.shape) != ("U8", blocks.shape[:3]):
        raise blocks.refusal(f"needs {stack}_scales, in U8 of shape {quote(blocks.shape[:3])}")
    shape = blocks.shape[1], blocks.shape[2] * BLOCK

    def load(expert: int, reader: Reader) -> Weight:
        pairs, exponents = (each.read_rows(reader, expert, expert + 1) for each in (blocks, scales))
        if exponents.max() == _NOT_A_NUMBER:
            raise scales.refusal("has a scale that is not a finite number")
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(shape)
        # The coding's levels are twice the format's, which makes them whole.
        halves: NDArray[Any] = np.ldexp(np.float32(0.5), exponents[0].astype(np.int32) - 127)
        return Weight(codes, MXFP4, halves.astype(FLOAT_TYPES["bfloat16"]))

    return _each(blocks, stack, shape, MXFP4.name, blocks.size + scales.size, load)


def _each(
    tensor: FileTensor,
    stack: str,
    shape: Shape,
    kind: str,
    size: int,
    load: Callable[[int, Reader], Weight],
) -> Iterator[tuple[str, StoredTensor]]:
    module, matrices = renamed(tensor.name).rpartition(".")[0], STACKS[stack]
    leaf = "bias" if tensor.part.endswith("_bias") else "weight"
    for expert in range(tensor.shape[0]):
        for place, matrix in enumerate(matrices):
            own = range(place, shape[0], len(matrices))
            read, share = _Rows(partial(load, expert), own), size // tensor.shape[0] // own.step
            stored = StoredTensor(
                tensor.name, tensor.path, (len(own), *shape[1:]), kind, share, read
            )
            yield f"{module}.{expert}.{matrix}.{leaf}", stored


class _Rows:
    """Holds a matrix from its first range of outputs until its last."""

    def __init__(self, load: _Load, own: range) -> None:
        self._load = load
        self._own = own
        self._held: Weight | None = None

    def __call__(self, reader: Reader, first: int, end: int) -> Weight:
        whole = self._held if self._held and first else self._load(reader)
        self._held = whole if end < len(self._own) else None
        return whole.rows(np.array(self._own[first:end]))
