"""Reads a checkpoint's tensors, strictly: each one is there, as expected, and nothing else is."""

import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.shards import local_shards
from pagewarden_engine.checkpoint.tensor_names import Part, parameters_in
from pagewarden_engine.errors import StartupError

Shape = tuple[int, ...]

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_TARGET_TYPES = {
    "auto": None,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}


@dataclass(frozen=True, slots=True)
class _Entry:
    path: Path
    name: str  # as stored
    part: Part
    shape: Shape  # of the part
    stored_type: str

    @property
    def size(self) -> int:
        return math.prod(self.shape) * _STORED_TYPES[self.stored_type].itemsize

    def map(self) -> torch.Tensor:
        # Each tensor has a mapping of its own, which ends with it. With one for the whole file,
        # all that had been read would count as the process's memory until loading was over.
        with _open(self.path) as file:
            tensor: torch.Tensor = file.get_tensor(self.name)
        return tensor[self.part]


class Weights:
    """A checkpoint's tensors. Names, shapes and types are checked before any is read.

    The head is tied if the expected tensors do not include it. Progress is in stored bytes.
    """

    def __init__(
        self,
        folder: Path,
        expected: Iterable[tuple[str, Shape]],
        dtype: str,
        on_progress: Callable[[int, int], None],
    ) -> None:
        self._entries = _match(folder, expected, _list_tensors(folder))
        self._dtype = _TARGET_TYPES[dtype]
        self._on_progress = on_progress
        self._total = sum(entry.size for entry in self._entries.values())
        self._done = 0

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def read(self, name: str) -> torch.Tensor:
        entry = self._entries[name]
        stored = entry.map()
        tensor = stored.to(self._dtype or stored.dtype)
        narrowed = tensor.dtype == torch.float16 and stored.dtype != torch.float16
        if narrowed and any(extreme.isinf() for extreme in tensor.aminmax()):
            raise StartupError(f"{name} has values too large for float16. Use --dtype auto.")
        self._done += entry.size
        self._on_progress(self._done, self._total)
        return tensor


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not os.access(path, os.R_OK):  # safetensors would report it as absent
        raise StartupError(f"{path} cannot be read. Check its permissions.")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise StartupError(
            f"{path} is truncated or is not a safetensors file ({quote(str(error))}). "
            "Delete it, and copy or download it again."
        ) from None


def _list_tensors(folder: Path) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    for path in local_shards(folder):
        with _open(path) as file:
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                header = file.get_slice(stored)
                for name, shape, part in parameters_in(stored, tuple(header.get_shape())):
                    if name in entries:
                        raise StartupError(
                            f"{folder} has the tensor {quote(name)} in both "
                            f"{entries[name].path.name} and {path.name}. Are the shards from "
                            "different checkpoints?"
                        )
                    entries[name] = _Entry(path, stored, part, shape, header.get_dtype())
    return entries


def _match(
    folder: Path, expected: Iterable[tuple[str, Shape]], found: dict[str, _Entry]
) -> dict[str, _Entry]:
    matched: dict[str, _Entry] = {}
    for name, shape in expected:
        entry = found.pop(name, None)
        if entry is None and name == EMBEDDING and HEAD not in matched:
            entry = found.pop(HEAD, None)  # a tied pair may be saved under either name
        if entry is None:
            hint = ", and config.json does not set tie_word_embeddings" if name == HEAD else ""
            raise StartupError(f"{folder} lacks the tensor {name}{hint}.")
        if entry.stored_type not in _STORED_TYPES:
            raise StartupError(
                f"{entry.path}: {name} has type {entry.stored_type}, but only bfloat16, float16 "
                "and float32 weights are supported."
            )
        if entry.shape != shape:
            raise StartupError(
                f"{entry.path}: {name} has shape {quote(entry.shape)}, but config.json calls for "
                f"{quote(shape)}."
            )
        matched[name] = entry

    spare_head = found.pop(HEAD, None)
    if found:
        more = f" and {len(found) - 1} more" if len(found) > 1 else ""
        raise StartupError(
            f"{folder} has the tensor {quote(found[min(found)].name)}{more}, which the model in "
            "config.json has no place for."
        )
    if spare_head and not (
        spare_head.stored_type in _STORED_TYPES
        and torch.equal(spare_head.map(), matched[EMBEDDING].map())
    ):
        raise StartupError(
            f"{folder}: config.json sets tie_word_embeddings, but {HEAD} differs from {EMBEDDING}. "
            "Set it to false to use the stored head."
        )
    return matched
