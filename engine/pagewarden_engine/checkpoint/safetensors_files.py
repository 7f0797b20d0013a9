"""Lists the tensors in a folder's safetensors files."""

import json
import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.shards import local_shards
from pagewarden_engine.checkpoint.stored import Reader, Shape, StoredTensor
from pagewarden_engine.checkpoint.tensor_names import parameters_in
from pagewarden_engine.checkpoint.weight import FLOAT_TYPES, Weight
from pagewarden_engine.errors import StartupError

_FORMATS = {"BF16": "bfloat16", "F16": "float16", "F32": "float32"}


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """By the names that the decoder asks for."""
    found: dict[str, StoredTensor] = {}
    for path in local_shards(folder):
        for name, tensor in _tensors_in(path):
            if name in found:
                raise StartupError(
                    f"{folder} has the tensor {quote(name)} in both {found[name].path.name} and "
                    f"{path.name}. Are the shards from different checkpoints?"
                )
            found[name] = tensor
    return found


def _tensors_in(path: Path) -> Iterator[tuple[str, StoredTensor]]:
    start, header = _read_header(path)
    for stored_name, entry in header.items():
        first, end = entry["data_offsets"]
        element = (end - first) // max(math.prod(entry["shape"]), 1)
        kind = _FORMATS.get(entry["dtype"])
        for name, shape, skipped in parameters_in(stored_name, tuple(entry["shape"])):
            offset, size = start + first + skipped * element, math.prod(shape) * element
            read = partial(_read_rows, path, offset, shape, kind) if kind else None
            yield name, StoredTensor(stored_name, path, shape, kind or entry["dtype"], size, read)


def _read_header(path: Path) -> tuple[int, dict[str, Any]]:
    """Also returns where the data starts. The library checks the header, but hides its offsets."""
    try:
        with path.open("rb") as file, safe_open(path, "numpy"):
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror or error}.") from None
    except SafetensorError as error:
        raise StartupError(
            f"{path} is truncated or is not a safetensors file ({quote(str(error))}). "
            "Delete it, and copy or download it again."
        ) from None
    header.pop("__metadata__", None)
    return 8 + length, header


def _read_rows(
    path: Path, offset: int, shape: Shape, kind: str, reader: Reader, first: int, end: int
) -> Weight:
    row_bytes = math.prod(shape[1:]) * FLOAT_TYPES[kind].itemsize
    data = reader.read(path, offset + first * row_bytes, (end - first) * row_bytes)
    return Weight(data.view(FLOAT_TYPES[kind]).reshape(end - first, *shape[1:]))
