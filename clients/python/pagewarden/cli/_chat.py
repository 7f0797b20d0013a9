"""The `chat` command."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import click

from pagewarden._client import Client
from pagewarden.cli._answer import show_answer
from pagewarden.cli._options import client_options, retry_flag
from pagewarden.cli._output import report_error, write
from pagewarden.cli._request_flags import MAX_STDIN_MIB, turn_flags, turn_keywords
from pagewarden.errors import ExceedsCacheCapacityError, PagewardenError, PromptTooLongError
from pagewarden.v1.inference_pb2 import GenerateResponse

_CLEAR = "/clear"


@click.command()
@turn_flags
@retry_flag
@client_options(default_timeout=None, streams=True)
def chat(client: Client, system: str | None, as_json: bool, **options: Any) -> None:
    """Talk with the model. Each line of stdin is one turn.

    On a terminal, reasoning is dimmed. Ctrl-C stops an answer, /clear forgets the conversation,
    and Ctrl-D leaves.
    """
    options = turn_keywords(**options)
    opening = [] if system is None else [{"role": "system", "content": system}]
    history = opening
    interactive = sys.stdin.isatty()
    failed = False
    for line in _typed_lines() if interactive else _piped_lines():
        if line.strip() == _CLEAR:
            history = opening
        elif line.strip():
            asked = [*history, {"role": "user", "content": line}]
            try:
                answer = _answer(client, asked, as_json, options)
            except PagewardenError as error:
                failed = True
                report_error(error, as_json=as_json)
                too_long = isinstance(error, PromptTooLongError | ExceedsCacheCapacityError)
                if too_long and history != opening and not as_json:
                    click.echo(f"{_CLEAR} starts a new conversation.", err=True)
            else:
                if answer is not None:
                    history = [*asked, {"role": "assistant", "content": answer}]
    sys.exit(1 if failed and not interactive else 0)


def _answer(
    client: Client, messages: list[dict[str, str]], as_json: bool, options: dict[str, Any]
) -> str | None:
    """Shows the answer, and returns as much of it as came. None if Ctrl-C came first."""
    pieces: list[str] = []

    def noted(message: GenerateResponse) -> GenerateResponse:
        pieces.append(message.text)
        return message

    try:
        # A pipe gets the text as it is. A server with no reasoning_format may not know the field.
        if sys.stdout.isatty() and not as_json and client.model_info().reasoning_format:
            options = options | {"split_reasoning": True}
        with client.generate(chat=messages, **options) as stream:
            show_answer(map(noted, stream), as_json=as_json)
    except KeyboardInterrupt:
        write("" if as_json else "\n")
    return "".join(pieces) if pieces else None


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives input() editing and history)

    hint = f"Ctrl-C stops an answer, {_CLEAR} starts again, Ctrl-D leaves."
    click.secho(hint, dim=True, err=True)
    while True:
        try:
            yield input("> " if sys.stdout.isatty() else "")
        except KeyboardInterrupt:
            click.echo(err=True)
        except UnicodeDecodeError:
            click.echo("Error: That line is not text in this terminal's encoding.", err=True)
        except EOFError:
            click.echo(err=True)
            return


def _piped_lines() -> Iterator[str]:
    limit = MAX_STDIN_MIB << 20
    while line := sys.stdin.buffer.readline(limit + 1):
        if len(line) > limit:
            raise click.ClickException(f"A line on stdin is over {MAX_STDIN_MIB} MiB.")
        try:
            yield line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise click.ClickException("A line on stdin is not UTF-8 text.") from None
