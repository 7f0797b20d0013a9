"""The flags that every client command takes."""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import click

from pagewarden._client import Client
from pagewarden._transport import DEFAULT_ADDRESS

_Command = Callable[..., None]


def client_options(*, default_timeout: float | None) -> Callable[[_Command], _Command]:
    """Gives a command a `client`, and the keywords `as_json` and `timeout`."""

    def decorate(command: _Command) -> _Command:
        @click.option(
            "--server",
            metavar="HOST:PORT",
            default=DEFAULT_ADDRESS,
            envvar="PAGEWARDEN_SERVER",
            show_default=True,
            show_envvar=True,
            callback=_check_address,
            help="The server's address.",
        )
        @click.option(
            "--timeout",
            metavar="SECONDS",
            type=float,
            default=default_timeout,
            show_default=True,
            callback=_check_timeout,
            help="Give up after this long.",
        )
        @click.option("--json", "as_json", is_flag=True, help="Print JSON, errors included.")
        @click.help_option("-h", "--help")
        @functools.wraps(command)
        def with_client(server: str, **arguments: Any) -> None:
            # Otherwise gRPC's core writes lines of its own to stderr when a connection breaks.
            os.environ.setdefault("GRPC_VERBOSITY", "NONE")
            with Client(server) as client:
                command(client, **arguments)

        return with_client

    return decorate


def _check_address(context: click.Context, option: click.Parameter, address: str) -> str:
    if not address or not address.isprintable() or address.startswith(("http://", "https://")):
        raise click.BadParameter(f"expected HOST:PORT, such as {DEFAULT_ADDRESS}.")
    return address


def _check_timeout(
    context: click.Context, option: click.Parameter, seconds: float | None
) -> float | None:
    if seconds is not None and (math.isnan(seconds) or seconds <= 0):
        raise click.BadParameter("must be above 0.")
    return seconds
