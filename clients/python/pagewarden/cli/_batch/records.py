"""The output's lines. Later releases resume from them, so fields may only be added."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeAlias

import click

from pagewarden.cli._batch.lines import Line
from pagewarden.cli._output import as_dict, error_fields
from pagewarden.errors import PagewardenError
from pagewarden.v1 import inference_pb2 as pb

Outcome: TypeAlias = list[pb.GenerateResponse] | PagewardenError

_OPENING = b'{"line":'


@dataclass(frozen=True, slots=True)
class Record:
    """What became of one line of the input."""

    line: int
    digest: str
    fields: dict[str, Any]  # any id, and either choices or error

    @classmethod
    def of(cls, line: Line, own_id: str | int | None, outcome: Outcome) -> Self:
        fields: dict[str, Any] = {} if own_id is None else {"id": own_id}
        if isinstance(outcome, PagewardenError):
            fields["error"] = error_fields(outcome)
        else:
            fields["choices"] = [as_dict(choice) for choice in _joined(outcome)]
        return cls(line.number, line.digest, fields)

    @classmethod
    def decode(cls, data: bytes) -> Self | None:
        """None for anything but a whole record."""
        try:
            value = json.loads(data)
        except (ValueError, RecursionError):
            return None
        match value:
            case {"error": {"reason": str(), "message": str()}} | {"choices": list()}:
                line, digest = value.pop("line", None), value.pop("digest", None)
                if isinstance(line, int) and isinstance(digest, str):
                    return cls(line, digest, value)
        return None

    def encode(self) -> bytes:
        return (
            json.dumps({"line": self.line, "digest": self.digest, **self.fields}).encode() + b"\n"
        )

    @property
    def error(self) -> dict[str, Any] | None:
        return self.fields.get("error")

    def is_of(self, line: Line) -> bool:
        return (self.line, self.digest) == (line.number, line.digest)


def is_torn_record(data: bytes, line: Line) -> bool:
    """Whether a write of this line's record, cut short, could have left `data`."""
    opening = Record(line.number, line.digest, {}).encode().removesuffix(b"}\n")
    written = data.rstrip(b"\0")  # a power cut can leave zeros
    return written[: len(opening)] == opening[: len(written)]


def read_records(file: BinaryIO, path: Path) -> Iterator[Record]:
    """Every whole record. It leaves the file at the start of a torn last line, or at its end."""
    # The opening is read apart, so that a large file of another kind is never read whole.
    for number, opening in enumerate(iter(lambda: file.readline(len(_OPENING)), b""), start=1):
        could_be_one = _OPENING.startswith(opening.rstrip(b"\0"))
        data = opening + file.readline() if could_be_one else opening
        if record := Record.decode(data):
            yield record
        elif could_be_one and not data.endswith(b"\n"):
            file.seek(-len(data), 1)
            return
        else:
            raise click.ClickException(
                f"Line {number:,} of {path} is not a record that `pagewarden batch` wrote."
            )


def with_earlier_answers(
    lines: Iterable[Line], path: Path | None
) -> Iterator[tuple[Line, Record | None]]:
    """Pairs each line with its answer in an earlier output, if it has one.

    They are matched by text and order, not by number, so a failed line can be mended or removed.
    """
    answers = _answers(path) if path else iter(())
    answer = next(answers, None)
    for line in lines:
        if answer and answer.digest == line.digest:
            yield line, Record(line.number, answer.digest, answer.fields)
            answer = next(answers, None)
        else:
            yield line, None
    if answer:
        raise click.ClickException(
            f"{path} answers a line {answer.line:,} that the input no longer has, or has moved. "
            "With --reuse, only failed lines may be changed or removed."
        )


def _answers(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        yield from (record for record in read_records(file, path) if not record.error)


def _joined(messages: list[pb.GenerateResponse]) -> Iterator[pb.GenerateResponse]:
    """For each choice, the one message that its stream adds up to."""
    for index in sorted({message.index for message in messages}):
        pieces = [message for message in messages if message.index == index]
        whole = pb.GenerateResponse()
        for piece in pieces:
            whole.MergeFrom(piece)
        whole.text = "".join(piece.text for piece in pieces)
        whole.reasoning = "".join(piece.reasoning for piece in pieces)
        whole.ClearField("tool_calls")
        for call in (call for piece in pieces for call in piece.tool_calls):
            if call.name:
                whole.tool_calls.append(call)
            else:
                whole.tool_calls[-1].arguments += call.arguments
        yield whole
