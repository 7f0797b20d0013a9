"""`pagewarden gateway`. It needs only click until it starts, so --help always works."""

import signal
import sys
from importlib.util import find_spec
from typing import Any

import click

from pagewarden_gateway.settings import Settings

_PACKAGES = ("h11", "pydantic", "starlette", "structlog", "uvicorn", "uvloop")


@click.command(params=Settings.options())
@click.help_option("-h", "--help")
def gateway(**flags: Any) -> None:
    """Serve OpenAI's HTTP API in front of a server, or of a fleet.

    Each flag is also an environment variable: --listen is PAGEWARDEN_GATEWAY_LISTEN, but --server
    is PAGEWARDEN_SERVER.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until there is something to reload
    settings = Settings(**flags)
    if (settings.tls_cert is None) != (settings.tls_key is None):
        raise click.UsageError("Give both --tls-cert and --tls-key, or neither.")
    if settings.tls_client_ca and not settings.tls_cert:
        raise click.UsageError("--tls-client-ca needs --tls-cert and --tls-key.")
    if missing := [name for name in _PACKAGES if not find_spec(name)]:
        raise click.ClickException(
            f"The gateway is not installed ({missing[0]} is missing). In the repository, run "
            'pip install ".[gateway]".'
        )

    # structlog imports rich if it can, for output that a gateway never makes.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]

    from pagewarden_gateway.server import run

    run(settings)
