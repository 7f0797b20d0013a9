"""What the benchmarks that start `pagewarden serve` have in common."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

import click

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.signals import unwind_on_signals
from pagewarden import PagewardenError
from pagewarden_engine.resources import usable_cpus

_T = TypeVar("_T")

model_option = click.option(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="Hub name or folder."
)
threads_option = click.option(
    "--threads", type=click.IntRange(1), default=usable_cpus(), help="For each server."
)


def run(benchmark: Coroutine[Any, Any, _T]) -> _T:
    unwind_on_signals()
    try:
        return asyncio.run(benchmark)
    except (BenchmarkError, PagewardenError) as error:
        raise click.ClickException(str(error)) from None


def progress(line: str) -> None:
    click.echo(line, err=True)
