"""Measures the server process alone: gRPC, validation, the scheduler and the detokenizer.

Three servers take turns, and each gets to go first:

- a bare grpc.aio handler that sends one GenerateResponse a token, and does nothing else;
- `pagewarden serve` over a stand-in worker that answers each plan at once;
- the same, with a stand-in that takes a fixed time over each step, as a GPU would.

The stand-in asks for two plans in flight. A run opens all its streams at once on one connection,
each with 16 fresh token ids, and is timed from the first request to the last stream's end. After
the clock stops, every stream's token count and text are checked. One run is a warm-up.

The client only collects bytes, and the CPU time of both sides is reported, so a client that set the
pace would show. The worker is idle whenever it is between steps, from a run's first to its last. A
server that is slow to admit keeps the worker busy with small steps, so their size is reported too.
"""

import random
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import click

from benchmarks.compare.report import cpu_name
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.random_weights import write_random_checkpoint
from benchmarks.harness.signals import unwind_on_signals
from benchmarks.harness.table import spread, table
from benchmarks.streams.servers import Run, Server, start_bare, start_with_stand_in
from benchmarks.streams.vocabulary import write_tokenizer

TARGET_RATIO = 1.5
_WARM_UP_TOKENS = 16


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--streams", type=click.IntRange(1, 512), default=256)
@click.option("--tokens", type=click.IntRange(2, 4096), default=512, help="For each stream.")
@click.option("--step-ms", type=click.IntRange(1, 1000), default=7, help="The slower stand-in's.")
@click.option("--runs", type=click.IntRange(3, 100), default=3, help="The median is reported.")
def main(streams: int, tokens: int, step_ms: int, runs: int) -> None:
    unwind_on_signals()
    try:
        with ExitStack() as stack:
            model = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pagewarden-")))
            write_random_checkpoint(model, "tiny", "cpu")
            write_tokenizer(model)
            servers = [
                stack.enter_context(start_bare()),
                stack.enter_context(start_with_stand_in(model, streams, 0)),
                stack.enter_context(start_with_stand_in(model, streams, step_ms)),
            ]
            results = _take_turns(servers, streams, tokens, runs)
    except BenchmarkError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"{streams} streams of {tokens} tokens on {cpu_name()}: median (lowest-highest).\n")
    click.echo(_report(results, step_ms, streams))


def _take_turns(
    servers: Sequence[Server], streams: int, tokens: int, runs: int
) -> dict[str, list[Run]]:
    rng = random.Random(0)
    for server in servers:
        server.run(streams, _WARM_UP_TOKENS, rng)
    results: dict[str, list[Run]] = {server.program.name: [] for server in servers}
    for turn in range(runs):
        first = turn % len(servers)
        for server in [*servers[first:], *servers[:first]]:
            name, run = server.program.name, server.run(streams, tokens, rng)
            results[name].append(run)
            click.echo(f"{turn + 1}/{runs}, {name}: {run.tokens_a_second:,.0f}", err=True)
    return results


def _report(results: dict[str, list[Run]], step_ms: int, streams: int) -> str:
    rows = [
        ["", "Tokens a second", "Tokens a message", "Server CPU, µs a token", "Client CPU, µs"],
        *(
            [
                name,
                spread([run.tokens_a_second for run in runs], ",.0f"),
                spread([run.tokens_a_message for run in runs], ".1f"),
                spread([run.server_microseconds for run in runs], ".1f"),
                spread([run.client_microseconds for run in runs], ".1f"),
            ]
            for name, runs in results.items()
        ),
    ]
    bare, instant, paced = results.values()
    bare_rate, rate = (median(run.tokens_a_second for run in runs) for runs in (bare, instant))
    workers = [run.worker for run in paced if run.worker]
    idle = spread([worker.idle_share for worker in workers], ".1%")
    batch = spread([worker.streams_a_step for worker in workers], ".0f")
    return (
        f"{table(rows)}\n\n"
        f"- With 0 ms steps: {rate / bare_rate:.2f} times the bare handler's tokens a second. "
        f"The target at 256 streams is {TARGET_RATIO}.\n"
        f"- With {step_ms} ms steps, which allow {streams * 1000 / step_ms:,.0f} tokens a second: "
        f"the worker was idle for {idle} of the time, and its mean step had {batch} streams."
    )


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.streams")
