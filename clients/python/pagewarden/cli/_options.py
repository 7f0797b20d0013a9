"""The flags that every client command takes."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from dataclasses import fields
from typing import Any

import click

from pagewarden._access import Tls
from pagewarden._async_client import AsyncClient
from pagewarden._client import Client
from pagewarden._transport import DEFAULT_ADDRESS

_Command = Callable[..., None]


def stacked(*decorators: Callable[[_Command], _Command]) -> Callable[[_Command], _Command]:
    """One decorator that does what these would, written one above the other."""
    return lambda command: functools.reduce(
        lambda inner, decorate: decorate(inner), reversed(decorators), command
    )


def _tls_option(flag: str, description: str, **settings: Any) -> Callable[[_Command], _Command]:
    # PAGEWARDEN_TLS_CERT and its like belong to `serve`, which may share an environment.
    variable = "PAGEWARDEN_CLIENT_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, envvar=variable, show_envvar=True, help=description, **settings)


def client_options(
    *,
    default_timeout: float | None,
    timeout_help: str = "Give up after this long.",
    streams: bool = False,
    kind: type[Client | AsyncClient] = Client,
) -> Callable[[_Command], _Command]:
    """Gives a command a `client` of that kind, and the keywords `as_json` and `timeout`."""
    return stacked(
        click.option(
            "--server",
            metavar="HOST:PORT",
            multiple=True,
            default=[DEFAULT_ADDRESS],
            envvar="PAGEWARDEN_SERVER",
            show_default=True,
            show_envvar=True,
            callback=_parse_addresses,
            help="The server. For replicas, repeat it, use commas, or give their DNS name.",
        ),
        click.option(
            "--api-key",
            metavar="KEY",
            envvar="PAGEWARDEN_API_KEY",
            show_envvar=True,
            help="Prefer the variable: other users can see a command's arguments.",
        ),
        _tls_option("--tls", "Use TLS. Each flag below implies it.", is_flag=True),
        _tls_option("--tls-ca", "Trust these authorities, not the public ones.", metavar="FILE"),
        _tls_option("--tls-cert", "This client's certificate, for mutual TLS.", metavar="FILE"),
        _tls_option("--tls-key", "The key of --tls-cert.", metavar="FILE"),
        _tls_option("--tls-server-name", "The name on the server's certificate.", metavar="NAME"),
        click.option(
            "--timeout",
            metavar="SECONDS",
            type=float,
            default=default_timeout,
            show_default=True,
            callback=check_seconds,
            help=timeout_help,
        ),
        click.option("--json", "as_json", is_flag=True, help="Print JSON, errors included."),
        click.help_option("-h", "--help"),
        functools.partial(_with_client, streams=streams, kind=kind),
    )


retry_flag = click.option(
    "--retry",
    is_flag=True,
    help="While the server is busy or away, try again until --timeout.",
)


def _with_client(command: _Command, *, streams: bool, kind: type[Client | AsyncClient]) -> _Command:
    @functools.wraps(command)
    def connected(server: list[str], api_key: str | None, tls: bool, **arguments: Any) -> None:
        # Otherwise gRPC's core writes lines of its own to stderr when a connection breaks.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        given = Tls(**{field.name: arguments.pop(f"tls_{field.name}") for field in fields(Tls)})
        try:
            client = kind(
                server,
                api_key=api_key,
                tls=given if tls or given != Tls() else None,
                retries="until_deadline" if arguments.pop("retry", False) else None,
            )
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        # Ctrl-C can leave a stream's read counted by grpcio but never begun. Closing the channel
        # then crashes grpcio's thread, so a command that streams leaves that to the process's exit.
        with client if isinstance(client, Client) and not streams else contextlib.nullcontext():
            command(client, **arguments)

    return connected


def _parse_addresses(
    context: click.Context, option: click.Parameter, values: tuple[str, ...]
) -> list[str]:
    # click has split the variable at its spaces, so "a, b" arrives as "a," and "b".
    addresses = [each.strip() for value in values for each in value.strip(",").split(",")]
    for address in addresses:
        if not address or not address.isprintable() or address.startswith(("http://", "https://")):
            raise click.BadParameter(f"expected HOST:PORT, such as {DEFAULT_ADDRESS}.")
    return addresses


def check_seconds(
    context: click.Context, option: click.Parameter, seconds: float | None
) -> float | None:
    if seconds is not None and (math.isnan(seconds) or seconds <= 0):
        raise click.BadParameter("must be above 0.")
    return seconds
