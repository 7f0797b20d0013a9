"""`pagewarden serve`. It needs only click until the server starts, so --help always works."""

from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import click

from pagewarden_service import limits
from pagewarden_service.flag_types import CountOrAuto, Number, Seconds, address, device, size
from pagewarden_service.settings import Settings

_Command = TypeVar("_Command", bound=Callable[..., Any])
_SERVER_PACKAGES = ("torch", "tokenizers", "safetensors", "structlog", "prometheus_client")
_INT32_MAX = 2**31 - 1
_DAY = 86_400


def _flag(name: str, text: str, **options: Any) -> Callable[[_Command], _Command]:
    variable = "PAGEWARDEN_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, help=text, envvar=variable, show_default=True, **options)


def _choice(name: str, text: str, *values: str) -> Callable[[_Command], _Command]:
    return _flag(name, text, type=click.Choice(values, case_sensitive=False), default=values[0])


def _count(name: str, text: str, highest: int = _INT32_MAX) -> Callable[[_Command], _Command]:
    return _flag(name, text, type=CountOrAuto(highest), default="auto")


@click.command()
@click.help_option("-h", "--help")
@_flag("--model", "A hub name or a folder.", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@_flag("--revision", "A hub model's branch, tag or commit.")
@_flag("--listen", "Host and port. Port 0 picks one.", type=address, default="127.0.0.1:50051")
@_flag("--device", "cpu, cuda or cuda:N. auto: a GPU if there is one.", type=device, default="auto")
@_choice(
    "--dtype",
    "The weights' type, which a GPU also computes in. auto: as stored, but 16 bits on a GPU.",
    "auto",
    "bfloat16",
    "float16",
    "float32",
)
@_choice("--quantize", "int8 rounds the weights as they load. CPU kernels only.", "none", "int8")
@_choice("--attention", "The back end.", "auto", "cpu", "reference", "triton", "flash-attn")
@_count("--threads", "Compute threads. auto: the cores that may be used.", 1024)
@_count("--page-size", "Tokens in a cache page. auto: 16, or 256 with flash-attn.", 4096)
@_count("--cache-pages", "Pages in the pool. auto: from free memory.")
@_flag("--cache-memory", "The pool's size, such as 512MiB, instead of --cache-pages.", type=size)
@_count("--max-context", "The context window. auto: the model's.")
@_flag(
    "--default-max-tokens",
    "The max_tokens of a request that sets none.",
    type=click.IntRange(1, _INT32_MAX),
    default=1024,
)
@_count("--max-running", "Sequences that run at once. auto: by device.", 65_536)
@_flag("--max-queue", "Requests that wait at once.", type=click.IntRange(0, 65_536), default=256)
@_flag(
    "--max-queue-time",
    "The max_queue_time of a request that sets none.",
    type=Seconds(0, limits.MAX_QUEUE_SECONDS),
    default=30,
)
@_count("--step-tokens", "Tokens in one step, which sets the prefill chunk. auto: by device.")
@_flag(
    "--step-timeout",
    "A worker that takes longer over one step is replaced.",
    type=Seconds(0, _DAY, min_open=True),
    default=120,
)
@_flag(
    "--stall-timeout",
    "A stream whose client reads nothing for this long is ended.",
    type=Seconds(0, _DAY, min_open=True),
    default=30,
)
@_flag(
    "--drain-timeout",
    "How long running streams get to finish after SIGTERM.",
    type=Seconds(0, _DAY),
    default=25,
)
@_flag(
    "--overcommit",
    "Reserve only 1/F of each budget, and pause requests when pages run short.",
    type=Number(1, 1024),
    default=1,
)
@_flag(
    "--speculate",
    "Check up to this many tokens a step, drafted from earlier text. 0 is off.",
    type=click.IntRange(0, 64),
    default=0,
)
@_flag("--metrics-listen", "Host and port for /metrics, /livez and /readyz.", type=address)
@_flag("--tls-cert", "The server's PEM certificate chain.", type=Path)
@_flag("--tls-key", "The PEM key of --tls-cert.", type=Path)
@_flag("--tls-client-ca", "Require client certificates from these PEM authorities.", type=Path)
@_flag("--api-keys-file", "Require a key from this file of `tenant key` lines.", type=Path)
@_choice("--log-level", "The least severe lines to log.", "info", "debug", "warning", "error")
@_choice("--log-format", "auto: JSON unless on a terminal.", "auto", "json", "text")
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
    if not all(map(find_spec, _SERVER_PACKAGES)):
        raise click.ClickException(
            'The server is not installed. In the repository, run: pip install ".[server]"'
        )

    try:  # these read some of their variables as they are imported
        import opentelemetry.propagate
        import opentelemetry.sdk.trace  # noqa: F401
    except ValueError as error:
        raise click.ClickException(f"An OTEL_* variable has a bad value: {error}") from None

    from pagewarden_engine.errors import StartupError
    from pagewarden_service.server import run

    try:
        status = run(settings)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    click.get_current_context().exit(status)
