"""Pairs the tensors of an adapter's file, strictly: each is half of a pair, or is refused."""

import re
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import xxhash
from numpy.typing import NDArray

from pagewarden_engine.checkpoint.adapter_settings import MERGE, Scaling
from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.interface import Checkpoint
from pagewarden_engine.checkpoint.safetensors_files import FileTensor, tensors_in
from pagewarden_engine.checkpoint.stored import EMBEDDING, HEAD, Reader
from pagewarden_engine.checkpoint.tensor_names import is_used, renamed
from pagewarden_engine.checkpoint.weight import FLOAT8, FLOAT_TYPES
from pagewarden_engine.errors import StartupError

Floats = NDArray[np.float32]
Factors = tuple[Floats, Floats]

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_HEAD_COPY = "lm_head.base_layer.weight"  # PEFT saves it whenever the head is adapted
_TYPES = {
    "F64": np.dtype(np.float64),
    "F32": FLOAT_TYPES["float32"],
    "F16": FLOAT_TYPES["float16"],
    "BF16": FLOAT_TYPES["bfloat16"],
    "F8_E4M3": FLOAT8,
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
}
# By a part of their names.
_OTHER_TENSORS = {
    "lora_embedding": "adapts an embedding",
    "embed_tokens": "changes the embedding",
    "lora_magnitude_vector": "is of DoRA",
    ".bias": "is a trained bias",
}
_ROWS_AT_ONCE = 1024
# How far a row of the head's copy may be from the base's, as a share of its length.
_ROUNDED, _QUANTIZED = 0.01, 0.5


@dataclass(frozen=True, slots=True)
class _Pair:
    down: FileTensor
    up: FileTensor
    factor: float


class AdapterTensors:
    def __init__(self, path: Path, scaling: Scaling) -> None:
        """Reads only the file's header."""
        self._head_copy: FileTensor | None = None
        halves: dict[str, dict[str, FileTensor]] = {}
        for tensor in tensors_in(path):
            name = tensor.name.removeprefix(_PREFIX)
            if not is_used(name):
                continue
            if match := _FACTOR.fullmatch(name):
                halves.setdefault(match[1], {})[match[2]] = _float_matrix(tensor)
            elif renamed(name) == _HEAD_COPY:
                self._head_copy = _float_matrix(tensor)
            else:
                kinds = (kind for part, kind in _OTHER_TENSORS.items() if part in name)
                kind = next(kinds, "is a module that was saved whole")
                raise tensor.refusal(f"{kind}, which is not supported. {MERGE}")

        self._pairs: dict[str, _Pair] = {}
        for module, found in sorted(halves.items()):
            pair, name = _pair(module, found, scaling), renamed(f"{module}.weight")
            if self._pairs.setdefault(name, pair) is not pair:
                raise pair.down.refusal(f"adapts {quote(name)}, and so does another")
        if not self._pairs:
            raise StartupError(f"{path} has no LoRA tensors for a language model.")

    def shapes(self) -> dict[str, tuple[int, int, int]]:
        return {
            name: (pair.up.shape[0], pair.down.shape[0], pair.down.shape[1])
            for name, pair in self._pairs.items()
        }

    def read(self, base: Checkpoint) -> tuple[dict[str, Factors], str]:
        """Also returns their digest."""
        if self._head_copy:
            _check_head(self._head_copy, base)
        factors, digest = {}, xxhash.xxh3_128()
        for name, pair in self._pairs.items():
            factors[name] = down, up = _floats(pair.down), _floats(pair.up, pair.factor)
            for part in (name.encode(), down.data, up.data):
                digest.update(part)
        return factors, digest.hexdigest()


def _float_matrix(tensor: FileTensor) -> FileTensor:
    if tensor.type not in _TYPES:
        raise tensor.refusal(f"has type {tensor.type}, but must be one of {', '.join(_TYPES)}")
    if len(tensor.shape) != 2 or 0 in tensor.shape:
        raise tensor.refusal(f"has shape {quote(tensor.shape)}, but only matrices can be adapted")
    return tensor


def _pair(module: str, halves: dict[str, FileTensor], scaling: Scaling) -> _Pair:
    if len(halves) == 1:
        [half] = halves.values()
        raise half.refusal("lacks its other half")
    down, up, rank = halves["A"], halves["B"], scaling.rank_of(module)
    for tensor, found in ((down, down.shape[0]), (up, up.shape[1])):
        if found != rank:
            raise tensor.refusal(f"has rank {found}, but the adapter's settings give it {rank}")
    return _Pair(down, up, scaling.factor_of(module))


@np.errstate(over="ignore", invalid="ignore")
def _floats(tensor: FileTensor, factor: float = 1.0) -> Floats:
    data = Reader().read(tensor.path, tensor.offset, tensor.size)
    values: Floats = data.view(_TYPES[tensor.type]).astype(np.float32).reshape(tensor.shape)
    values *= factor
    if not np.isfinite(values).all():
        raise tensor.refusal("has a value that is not a finite number")
    return values


def _check_head(copy: FileTensor, base: Checkpoint) -> None:
    """PEFT would put the copy in the base's place, so it must be the base's own head."""
    tensors = base.tensors()
    head = tensors.get(HEAD) or tensors.get(EMBEDDING)
    refusal = copy.refusal(f"is not the head of {base.name}, and cannot replace it. {MERGE}")
    if not (head and head.read and head.shape == copy.shape):
        raise refusal
    rows, width = copy.shape
    tolerance = _ROUNDED if head.format in FLOAT_TYPES else _QUANTIZED
    for first in range(0, rows, _ROWS_AT_ONCE):
        own = head.read(Reader(), first, min(first + _ROWS_AT_ONCE, rows)).floats()
        distances = np.linalg.norm(_floats(copy.piece(first * width, own.shape)) - own, axis=1)
        # The constant is for unused tokens' rows, which may be too small for 16 bits to keep.
        if (distances > tolerance * np.linalg.norm(own, axis=1) + 1e-4).any():
            raise refusal
