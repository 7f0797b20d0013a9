"""Prints what a server sent, without letting it drive the terminal."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import click
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from pagewarden.errors import InvalidRequestError, PagewardenError, TransportError
from pagewarden.v1.inference_pb2 import CacheStatsResponse

# C0, DEL and C1 begin escape sequences or move the cursor. The rest reorder text on the screen.
_CONTROLS = [*range(0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_SPELLINGS = {code: chr(code).encode("unicode_escape").decode() for code in _CONTROLS} | {
    ord("\n"): "\n",
    ord("\t"): "\t",
    ord("\r"): "",  # so that CRLF reads as a line break
}


def one_line(text: str) -> str:
    return " ".join(text.translate(_SPELLINGS).split())


def write(text: str) -> None:
    """Writes to stdout at once: exactly to a pipe, and with controls spelt out on a terminal."""
    sys.stdout.write(text.translate(_SPELLINGS) if sys.stdout.isatty() else text)
    sys.stdout.flush()


def write_aside(text: str) -> None:
    """Writes to stderr, dimmed on a terminal, so that stdout holds only the answer."""
    click.secho(text.translate(_SPELLINGS), dim=True, err=True, nl=False)


def as_dict(message: Message) -> dict[str, Any]:
    return MessageToDict(
        message, preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def write_json(value: Message | dict[str, Any]) -> None:
    write(json.dumps(as_dict(value) if isinstance(value, Message) else value) + "\n")


def table(rows: Sequence[Sequence[str]], *, text_columns: int) -> list[str]:
    """Lines of cells in columns. The first columns are text, and the rest are aligned right."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in cells
    ]


def error_text(error: PagewardenError) -> str:
    if isinstance(error, TransportError):
        return f"The call to the server failed ({error.code.name}): {error.message}"
    return error.message


def error_fields(error: PagewardenError) -> dict[str, Any]:
    fields = {
        "code": error.code.name,
        "reason": error.reason,
        "message": error.message,
        "metadata": error.metadata,
        "retry_after": error.retry_after,
    }
    if isinstance(error, InvalidRequestError):
        fields["violations"] = error.violations
    return fields


def report_error(
    error: PagewardenError | click.ClickException, *, as_json: bool, address: str | None = None
) -> None:
    """`address` names the replica that failed, where there are several."""
    if isinstance(error, PagewardenError):
        line, details = error_text(error), error_fields(error)
    else:
        line = error.format_message()
        details = {"message": line}
    if address is not None:
        line, details["address"] = f"{address}: {line}", address
    click.echo(json.dumps({"error": details}) if as_json else f"Error: {one_line(line)}", err=True)


def page_contents(ledger: CacheStatsResponse) -> str:
    layers = f" in 1/{ledger.page_tables} of the layers" if ledger.page_tables > 1 else ""
    return f"of {ledger.page_size} tokens{layers}"
