"""What the benchmarks that start `pagewarden serve` have in common."""

import asyncio
import shlex
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

import click

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.signals import unwind_on_signals
from pagewarden import PagewardenError
from pagewarden_engine.resources import usable_cpus

_T = TypeVar("_T")

model_option = click.option(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Hub name, folder or GGUF file."
)
threads_option = click.option(
    "--threads", type=click.IntRange(1), default=usable_cpus(), help="For each server."
)


def _split(context: click.Context, option: click.Parameter, text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None


flags_option = click.option(
    "--flags", default="", callback=_split, help='For pagewarden, such as "--cache-dtype int8".'
)


def some_of(flag: str, known: Collection[str], help_text: str) -> Callable[[Any], Any]:
    def parse(context: click.Context, option: click.Parameter, text: str) -> list[str]:
        names = list(dict.fromkeys(name.strip() for name in text.split(",")))
        for name in names:
            if name not in known:
                raise click.BadParameter(f"{name!r} is not one of {', '.join(known)}.")
        return names

    return click.option(flag, default=",".join(known), callback=parse, help=help_text)


def run(benchmark: Coroutine[Any, Any, _T]) -> _T:
    unwind_on_signals()
    try:
        return asyncio.run(benchmark)
    except (BenchmarkError, PagewardenError) as error:
        raise click.ClickException(str(error)) from None


def progress(line: str) -> None:
    click.echo(line, err=True)
