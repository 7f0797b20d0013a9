"""Reads the input: a request on each line."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn, Self

import click
import grpc
from google.protobuf import json_format

from pagewarden.errors import PagewardenError
from pagewarden.v1.inference_pb2 import GenerateRequest, Sampling

_LONGEST_LINE = 64 << 20  # characters; a server takes 8 MiB, which JSON's escapes can make 48
_PADDING = " \t\n\ufeff"  # files that were joined have a BOM in the middle


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    text: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="surrogateescape")).hexdigest()[:16]


class Input:
    """The lines that are not blank. It can be read again, and holds one line at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # A byte that is not UTF-8 then fails its own line, and no other.
        self._file = path.open(encoding="utf-8-sig", errors="surrogateescape")
        self._version = self._current_version()

    def __iter__(self) -> Iterator[Line]:
        self._file.seek(0)
        for number, text in enumerate(iter(self._read_line, ""), start=1):
            if number == 1 and "\0" in text:
                raise click.ClickException(f"{self.path} is not UTF-8 text. Save it as UTF-8.")
            if stripped := text.strip(_PADDING):
                yield Line(number, stripped)

    def _read_line(self) -> str:
        text = rest = self._file.readline(_LONGEST_LINE + 1)
        while rest and not rest.endswith("\n"):
            rest = self._file.readline(_LONGEST_LINE)
        if self._current_version() != self._version:
            raise click.ClickException(f"{self.path} changed while it was being read.")
        return text

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()


@dataclass(frozen=True, slots=True)
class Entry:
    """What a line says. One that is not a request still has its id, if that could be read."""

    id: str | int | None
    request: GenerateRequest | PagewardenError
    affinity: str | None = None
    has_priority: bool = False  # the request itself cannot tell 0 from none


def parse(line: Line) -> Entry:
    own_id = None
    try:
        fields = _json_object(line.text)
        if type(fields.get("id")) not in (str, int, type(None)):
            raise ValueError("id must be a string or an integer.")
        own_id, affinity = fields.pop("id", None), fields.pop("affinity", None)
        if not (affinity is None or is_text(affinity)):
            raise ValueError("affinity must be a string of valid Unicode.")
        return Entry(own_id, _request(fields), affinity, fields.get("priority") is not None)
    except RecursionError:
        problem = "The line is nested too deeply."
    except ValueError as error:
        problem = str(error)
    code = grpc.StatusCode.INVALID_ARGUMENT
    return Entry(own_id, PagewardenError(problem[:500], code=code, reason="INVALID_LINE"))


def is_text(value: object) -> bool:
    """JSON's escapes, and a command's arguments, can hold halves of surrogate pairs."""
    return isinstance(value, str) and not re.search(r"[\ud800-\udfff]", value)


def _json_object(text: str) -> dict[str, Any]:
    if len(text) > _LONGEST_LINE:
        raise ValueError(f"The line is over {_LONGEST_LINE:,} characters.")
    try:
        fields = json.loads(text.encode(), object_pairs_hook=_unique, parse_constant=_refuse)
    except UnicodeError:
        raise ValueError("The line is not UTF-8 text.") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"The line is not JSON, at column {error.colno}: {error.msg}.") from None
    if not isinstance(fields, dict):
        raise ValueError('The line must be one JSON object, such as {"prompt": "Hello"}.')
    return fields


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r} is given twice.")
        fields[name] = value
    return fields


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not a JSON value.")


def _request(fields: dict[str, Any]) -> GenerateRequest:
    # The likeliest slips, for which protobuf's own message is of no help.
    if misplaced := fields.keys() & Sampling.DESCRIPTOR.fields_by_name.keys():
        raise ValueError(f'Write {min(misplaced)} as "sampling": {{"{min(misplaced)}": ...}}.')
    if "messages" in fields or isinstance(fields.get("chat"), list | str):
        raise ValueError('Write a chat as "chat": {"messages": [...]}.')
    if isinstance(fields.get("prompt_ids"), list):
        raise ValueError('Write ids as "prompt_ids": {"ids": [...]}.')
    try:
        return json_format.ParseDict(fields, GenerateRequest())
    except json_format.ParseError as error:
        raise ValueError(str(error).partition("\n")[0]) from None  # the rest lists every field
    except OverflowError:
        raise ValueError("A number is too large.") from None
    except SystemError:  # how protobuf's C code fails to look up such a name
        raise ValueError("A name is not valid Unicode.") from None
