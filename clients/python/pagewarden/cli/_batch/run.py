"""One run of a batch: checks what is done, does the rest, and says how it ended."""

import asyncio
import signal
from collections.abc import Iterable
from pathlib import Path

import click

from pagewarden.cli._batch.asking import Asker
from pagewarden.cli._batch.lines import Input, Line, parse
from pagewarden.cli._batch.output import Output
from pagewarden.cli._batch.progress import show_progress
from pagewarden.cli._batch.records import Record, with_earlier_answers
from pagewarden.cli._batch.tally import Tally
from pagewarden.cli._output import write, write_json

_SOME_FAILED = 3  # the exit status
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_LONGEST_BACKLOG = 10_000  # lines that may begin while an earlier one is unfinished


def run(
    asker: Asker, source: Path, target: Path, reuse: Path | None, *, concurrency: int, as_json: bool
) -> int:
    """Returns the exit status. What stops a run early is raised, after the summary."""
    try:
        with Input(source) as lines:
            # A first reading, so that an input or a --reuse that will not do creates no output.
            tally = Tally(total=sum(1 for _ in with_earlier_answers(lines, reuse)))
            with Output(target) as output:
                for record in output.resume(lines):
                    tally.count(record)
                tally.resumed = tally.done
                job = _Job(asker, output, tally, concurrency)
                try:
                    stopped_by = asyncio.run(job.run(with_earlier_answers(lines, reuse)))
                    output.sync()
                finally:
                    _sum_up(tally, as_json)
    except BrokenPipeError:
        raise  # click ends quietly
    except OSError as error:
        raise click.ClickException(f"{error.filename or target}: {error.strerror}.") from None
    if stopped_by:
        return 128 + stopped_by  # as a shell reports a signal
    return _SOME_FAILED if tally.failed else 0


def _sum_up(tally: Tally, as_json: bool) -> None:
    if as_json:
        write_json(tally.as_dict())
    else:
        write(tally.as_text())


class _Job:
    """It all happens on one event loop, so no signal or other line lands in a write."""

    def __init__(self, asker: Asker, output: Output, tally: Tally, concurrency: int) -> None:
        self._asker = asker
        self._output = output
        self._tally = tally
        self._concurrency = concurrency
        self._running = 0
        self._has_room = asyncio.Event()
        self._stopped_by: signal.Signals | None = None

    async def run(self, lines: Iterable[tuple[Line, Record | None]]) -> signal.Signals | None:
        """Returns the signal that stopped it, if one did."""
        loop = asyncio.get_running_loop()
        try:
            async with self._asker.client, asyncio.TaskGroup() as tasks:
                progress = tasks.create_task(show_progress(self._tally, self._asker))
                work = tasks.create_task(self._start_each(lines))
                work.add_done_callback(lambda _: progress.cancel())
                for number in _STOP_SIGNALS:
                    loop.add_signal_handler(number, self._stop, work, number)
        except ExceptionGroup as group:
            raise _first(group) from None
        finally:
            for number in _STOP_SIGNALS:  # else a second one, as the loop closes, prints a trace
                loop.remove_signal_handler(number)
        return self._stopped_by

    def _stop(self, work: asyncio.Task[None], number: signal.Signals) -> None:
        if work.cancel():
            self._stopped_by = number

    async def _start_each(self, lines: Iterable[tuple[Line, Record | None]]) -> None:
        async with asyncio.TaskGroup() as tasks:
            for line, earlier in lines:
                if not self._output.expect(line):
                    continue
                if earlier:
                    self._add(earlier)
                    self._tally.reused += 1
                else:
                    self._running += 1
                    tasks.create_task(self._do(line))
                await asyncio.sleep(0)  # a long run of reused lines must not shut out the rest
                while (
                    self._running == self._concurrency or self._output.backlog >= _LONGEST_BACKLOG
                ):
                    self._has_room.clear()
                    await self._has_room.wait()

    async def _do(self, line: Line) -> None:
        entry = parse(line)
        outcome = await self._asker.ask(entry)
        self._add(Record.of(line, entry.id, outcome))
        if isinstance(outcome, list):
            self._tally.generated_tokens += sum(each.usage.completion_tokens for each in outcome)
        self._running -= 1
        self._has_room.set()

    def _add(self, record: Record) -> None:
        self._output.add(record)
        self._tally.count(record)


def _first(error: Exception) -> Exception:
    return _first(error.exceptions[0]) if isinstance(error, ExceptionGroup) else error
