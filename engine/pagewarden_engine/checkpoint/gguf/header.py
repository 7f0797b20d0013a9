"""Reads what stands before the weights in one GGUF file, and trusts none of its numbers."""

import contextlib
import math
import os
import struct
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

from pagewarden_engine.checkpoint.fields import Fields, quote
from pagewarden_engine.checkpoint.gguf.tensor_types import SUPPORTED, UNSUPPORTED, TensorType
from pagewarden_engine.errors import StartupError

# Each is several times what the largest real files have.
_LONGEST_HEADER = 64 << 20  # bytes
_MOST_KEYS = 1 << 12
_MOST_TENSORS = 1 << 14
_MOST_ITEMS = 1 << 21  # of an array
_LONGEST_NAME = 1 << 10  # bytes

_MAGIC = b"GGUF"
_READ_AHEAD = 1 << 20  # bytes
_STRING, _ARRAY = 8, 9
# The other kinds of value, as struct spells them.
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_length_at = struct.Struct("<Q").unpack_from


@dataclass(frozen=True, slots=True)
class Array:
    """Left unparsed, since the worker needs no vocabulary."""

    kind: int
    count: int
    data: bytearray
    start: int

    def __str__(self) -> str:
        return f"a list of {self.count}"

    def items(self) -> list[Any]:
        """Raises UnicodeDecodeError."""
        data, end = self.data, self.start
        if self.kind != _STRING:
            return list(struct.unpack_from(f"<{self.count}{_NUMBERS[self.kind]}", data, end))
        strings = []
        for _ in range(self.count):
            start = end + 8
            end = start + _length_at(data, end)[0]
            strings.append(data[start:end].decode())
        return strings


@dataclass(frozen=True, slots=True)
class Entry:
    """Where a tensor is."""

    name: str
    path: Path
    shape: tuple[int, ...]  # as numpy orders it, which is the reverse of the file
    type: TensorType
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape) // self.type.weights * self.type.size


@dataclass(frozen=True, slots=True)
class Header:
    metadata: Fields
    tensors: dict[str, Entry]


def starts_as_gguf(path: Path) -> bool:
    """Some programs keep their models under a digest, with no suffix."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC
    return False


def read_header(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            return parse_header(path, file)
    except OSError as error:
        raise StartupError(f"{path} cannot be read: {error.strerror}.") from None


def parse_header(path: Path, file: BufferedReader) -> Header:
    return _Parser(path, file).header()


def read_list(metadata: Fields, name: str, of: type, count: int | None = None) -> list[Any]:
    """A list that the model needs."""
    array = metadata.required(name, metadata.get(name))
    try:
        items = array.items() if isinstance(array, Array) else None
    except UnicodeDecodeError:
        raise metadata.refusal(name, "one of them is not UTF-8") from None
    if items is None or (items and type(items[0]) is not of):
        raise metadata.refusal(name, f"must be a list of {of.__name__}")
    if count not in (None, len(items)):
        raise metadata.refusal(name, f"must be a list of {count}")
    return items


class _Parser:
    def __init__(self, path: Path, file: BufferedReader) -> None:
        self._path = path
        self._file = file
        self._file_size = os.fstat(file.fileno()).st_size
        self._data = bytearray(file.read(len(_MAGIC)))
        self._place = len(_MAGIC)

    def header(self) -> Header:
        if self._data != _MAGIC:
            raise StartupError(
                f"{self._path} is not a GGUF file: it starts with {bytes(self._data)!r}. "
                "Copy or download it again."
            )
        if (version := self._number("I")) not in (2, 3):
            kind = f"of version {version}" if version & 0xFFFF else "for big-endian processors"
            raise StartupError(
                f"{self._path} is a GGUF file {kind}, but only little-endian files of versions "
                "2 and 3 are supported."
            )
        tensors, keys = self._count("tensors", _MOST_TENSORS), self._count("keys", _MOST_KEYS)
        values: dict[str, Any] = {}
        for _ in range(keys):
            if (key := self._name()) in values:
                raise self._damage(f"it has the key {quote(key)} twice")
            values[key] = self._value(key)
        metadata = Fields(self._path, values)
        return Header(metadata, self._tensors(tensors, metadata))

    def _tensors(self, count: int, metadata: Fields) -> dict[str, Entry]:
        alignment = metadata.integer("general.alignment") or 32
        if alignment.bit_count() != 1:
            raise metadata.refusal("general.alignment", "must be a power of two")
        listed = sorted(self._tensor() for _ in range(count))
        start = end = self._place + -self._place % alignment
        tensors: dict[str, Entry] = {}
        for offset, name, shape, kind in listed:
            entry, tensor = Entry(name, self._path, shape, kind, start + offset), quote(name)
            if name in tensors:
                raise self._damage(f"it has the tensor {tensor} twice")
            if offset % alignment:
                raise self._damage(f"the tensor {tensor} is not aligned to {alignment} bytes")
            if entry.offset < end:
                raise self._damage(f"the tensor {tensor} overlaps the one before it")
            end = entry.offset + entry.size
            if end > self._file_size:
                raise self._cut(f"the tensor {tensor}")
            tensors[name] = entry
        return tensors

    def _tensor(self) -> tuple[int, str, tuple[int, ...], TensorType]:
        name = self._name()
        tensor = f"the tensor {quote(name)}"
        if not 1 <= (dimensions := self._number("I")) <= 4:
            raise self._damage(f"{tensor} has {dimensions} dimensions")
        shape = tuple(self._number("Q") for _ in range(dimensions))[::-1]
        number = self._number("I")
        if (kind := SUPPORTED.get(number)) is None:
            raise StartupError(
                f"{self._path}: {tensor} has type {UNSUPPORTED.get(number, number)}, which is not "
                "supported. Download the model in another type, such as Q4_K_M."
            )
        if 0 in shape or shape[-1] % kind.weights or (dimensions == 1 and kind.weights > 1):
            raise self._damage(f"{tensor} has shape {quote(shape)}, which {kind.name} cannot hold")
        return self._number("Q"), name, shape, kind

    def _value(self, key: str) -> Any:
        kind = self._number("I")
        if kind == _STRING:
            return self._text(self._number("Q"))
        if kind == _ARRAY:
            return self._array(key)
        code = self._code(key, kind)
        return _as_written(self._number(code)) if code == "f" else self._number(code)

    def _array(self, key: str) -> Array:
        if (kind := self._number("I")) == _ARRAY:
            raise StartupError(f"{self._path}: {quote(key)} nests lists, which is not supported.")
        count = self._count(f"items in {quote(key)}", _MOST_ITEMS)
        array = Array(kind, count, self._data, self._place)
        if kind != _STRING:
            self._take(count * struct.calcsize("<" + self._code(key, kind)))
            return array
        # No call for each string: there are up to a million of them.
        data, end, have = self._data, self._place, len(self._data)
        for _ in range(count):
            if end + 8 > have:
                have = self._fill(end + 8)
            end += 8 + _length_at(data, end)[0]
        self._take(end - self._place)
        return array

    def _code(self, key: str, kind: int) -> str:
        if kind not in _NUMBERS:
            raise self._damage(f"{quote(key)} has a value of the unknown kind {kind}")
        return _NUMBERS[kind]

    def _name(self) -> str:
        return self._text(self._count("bytes in a name", _LONGEST_NAME))

    def _text(self, size: int) -> str:
        start = self._take(size)
        return self._data[start : self._place].decode(errors="replace")

    def _count(self, what: str, most: int) -> int:
        count: int = self._number("Q")
        if count > most:
            raise self._damage(f"it claims {count} {what}, and the limit is {most}")
        return count

    def _number(self, code: str) -> Any:
        start = self._take(struct.calcsize("<" + code))
        return struct.unpack_from("<" + code, self._data, start)[0]

    def _take(self, size: int) -> int:
        """Moves on, and returns where those bytes start."""
        self._place += size
        self._fill(self._place)
        return self._place - size

    def _fill(self, end: int) -> int:
        if end > self._file_size:
            raise self._cut("its header")
        if end > _LONGEST_HEADER:
            raise self._damage(f"its header is longer than the limit, {_LONGEST_HEADER >> 20} MiB")
        while end > len(self._data):
            if not (more := self._file.read(_READ_AHEAD)):
                raise self._cut("its header")
            self._data += more
        return len(self._data)

    def _cut(self, what: str) -> StartupError:
        return StartupError(
            f"{self._path} is cut short or damaged: {what} runs past its {self._file_size} bytes. "
            "Copy or download it again."
        )

    def _damage(self, problem: str) -> StartupError:
        return StartupError(f"{self._path} is damaged: {problem}. Copy or download it again.")


def _as_written(number: float) -> float:
    """The author's 0.95, rather than float32's 0.949999988."""
    short = float(f"{number:.6g}")
    return short if struct.pack("<f", short) == struct.pack("<f", number) else number
