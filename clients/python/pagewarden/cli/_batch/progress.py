"""Shows on stderr how far a run has come: a bar on a terminal, and a few lines in a log."""

import asyncio
import math
import time

import click
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from pagewarden.cli._batch.asking import Asker
from pagewarden.cli._batch.tally import Tally
from pagewarden.cli._output import one_line

_REFRESH = 0.25  # seconds
_LOG_INTERVAL = 30.0  # seconds


async def show_progress(tally: Tally, asker: Asker) -> None:
    """Until it is cancelled."""
    console = Console(stderr=True)
    await (_draw(console, tally, asker) if console.is_interactive else _log(tally, asker))


async def _draw(console: Console, tally: Tally, asker: Asker) -> None:
    columns = BarColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        bar = progress.add_task(_status(tally, asker), total=tally.total, completed=tally.done)
        while True:
            await asyncio.sleep(_REFRESH)
            status = _status(tally, asker)
            progress.update(bar, description=status, completed=tally.done, refresh=True)


async def _log(tally: Tally, asker: Asker) -> None:
    logged_at, has_told_of_a_wait = -math.inf, False
    while True:
        # The first wait is told at once: it may be for a wrong address.
        is_first_wait = asker.obstacle is not None and not has_told_of_a_wait
        if is_first_wait or time.monotonic() - logged_at >= _LOG_INTERVAL:
            click.echo(_status(tally, asker), err=True)
            logged_at, has_told_of_a_wait = time.monotonic(), has_told_of_a_wait or is_first_wait
        await asyncio.sleep(_REFRESH)


def _status(tally: Tally, asker: Asker) -> str:
    status = f"{tally.done:,} of {tally.total:,} done, {tally.failed:,} failed"
    if error := asker.obstacle:
        status += f"; retrying after {one_line(error.reason or error.code.name)}"
    return status
