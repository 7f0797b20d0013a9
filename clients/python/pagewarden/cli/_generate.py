"""The `generate` command."""

from typing import Any

import click

from pagewarden._client import Client
from pagewarden.cli._answer import show_answer
from pagewarden.cli._options import client_options, retry_flag
from pagewarden.cli._request_flags import request_flags, request_keywords


@click.command()
@request_flags
@retry_flag
@client_options(default_timeout=None, streams=True)
def generate(client: Client, as_json: bool, **flags: Any) -> None:
    """Stream the model's answer to PROMPT, or to stdin if PROMPT is "-".

    PROMPT is sent as a chat's user message, unless --raw is given. Options that are left out take
    the server's defaults.
    """
    if (flags["logprobs"] is not None or flags["prompt_logprobs"]) and not as_json:
        raise click.UsageError("--logprobs needs --json, and so does --prompt-logprobs.")
    with client.generate(**request_keywords(**flags)) as stream:
        show_answer(stream, as_json=as_json, headings=(flags["n"] or 1) > 1)
