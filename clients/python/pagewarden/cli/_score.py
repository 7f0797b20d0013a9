"""The `score` command."""

from typing import Any

import click

from pagewarden._client import Client
from pagewarden.cli._options import client_options, retry_flag
from pagewarden.cli._output import one_line, write, write_json
from pagewarden.cli._request_flags import (
    adapter_flag,
    input_flags,
    input_keywords,
    queue_flags,
    system_flag,
)


@click.command()
@input_flags
@click.option(
    "-c",
    "--continuation",
    "continuations",
    metavar="TEXT",
    multiple=True,
    required=True,
    help="What might follow, with any leading space. Repeatable.",
)
@system_flag
@adapter_flag
@queue_flags
@retry_flag
@client_options(default_timeout=None)
def score(client: Client, continuations: tuple[str, ...], as_json: bool, **flags: Any) -> None:
    """Say how likely each continuation is after PROMPT, or after stdin if PROMPT is "-".

    PROMPT is sent as a chat's user message, unless --raw is given.
    """
    response = client.score(continuations=continuations, **input_keywords(**flags))
    if as_json:
        write_json(response)
        return
    write("   Logprob  Tokens  Greedy  Continuation\n")
    for text, each in zip(continuations, response.scores, strict=True):
        greedy = "yes" if each.is_greedy else "no"
        write(f"{each.logprob:10.3f}  {each.token_count:6}  {greedy:6}  {one_line(text)}\n")
