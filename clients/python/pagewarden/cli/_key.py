"""The `key` command."""

import hashlib
import secrets
import sys

import click

from pagewarden._access import authorization
from pagewarden.cli._output import write, write_json
from pagewarden.cli._request_flags import read_text

_PREFIX = "pw_"  # so that a key never begins as a flag or a hash does, and a scanner can find it
_RANDOM_BYTES = 32


@click.command()
@click.option("--stdin", "from_stdin", is_flag=True, help="Print only the hash of a key on stdin.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, errors included.")
@click.help_option("-h", "--help")
def key(from_stdin: bool, as_json: bool) -> None:
    """Make an API key, and print it and its hash, on a line each. It needs no server.

    The caller gets the key. The hash goes in the server's --tenants-file or --api-keys-file.
    """
    secret = _given_key() if from_stdin else _PREFIX + secrets.token_hex(_RANDOM_BYTES)
    fields = {} if from_stdin else {"key": secret}
    fields["hash"] = f"sha256:{hashlib.sha256(secret.encode()).hexdigest()}"
    if as_json:
        write_json(fields)
    else:
        write("".join(f"{value}\n" for value in fields.values()))


def _given_key() -> str:
    if sys.stdin.isatty():
        text: str = click.prompt("Key", hide_input=True, err=True)
    else:
        text = read_text(sys.stdin.buffer, "The key on stdin")
    secret = text.strip()
    if secret.startswith("sha256:"):
        raise click.ClickException("That is a hash already. Give the key itself.")
    try:
        authorization(secret)
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    return secret
