"""`pagewarden serve`. It needs only click until the server starts, so --help always works."""

import signal
import sys
from importlib.util import find_spec
from typing import Any

import click

from pagewarden_service.settings import Settings

# Of the cpu extra. Some of them come with other software, so no single one tells.
_SERVER_PACKAGES = ("llguidance", "ml_dtypes", "safetensors", "structlog", "tokenizers", "xxhash")


@click.command(params=Settings.options())
@click.help_option("-h", "--help")
def serve(**flags: Any) -> None:
    """Serve a language model over gRPC.

    Each flag is also an environment variable: --cache-pages is PAGEWARDEN_CACHE_PAGES.
    """
    settings = Settings(**flags)
    if settings.cache_pages is not None and settings.cache_memory is not None:
        raise click.UsageError("Give --cache-pages or --cache-memory, not both.")
    if (settings.tls_cert is None) != (settings.tls_key is None):
        raise click.UsageError("Give both --tls-cert and --tls-key, or neither.")
    if settings.tls_client_ca and not settings.tls_cert:
        raise click.UsageError("--tls-client-ca needs --tls-cert and --tls-key.")
    if missing := [name for name in _SERVER_PACKAGES if not find_spec(name)]:
        raise click.ClickException(
            f"The server is not installed ({missing[0]} is missing). In the repository, run "
            'pip install ".[cpu]", or pip install ".[server]" for a GPU.'
        )

    signal.signal(signal.SIGHUP, lambda *_: None)  # the files are yet to be read
    # structlog and httpx import rich if they can, for output that a server never makes.
    sys.modules.setdefault("rich", None)  # type: ignore[arg-type]

    from pagewarden_engine.errors import StartupError
    from pagewarden_service.server import run

    try:
        status = run(settings)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    click.get_current_context().exit(status)
