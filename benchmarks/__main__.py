"""The benchmark's command line."""

import dataclasses
import json
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import click

from benchmarks.checkpoint import Checkpoint
from benchmarks.command import model_option, progress, run, threads_option
from benchmarks.gguf_export import cached_gguf
from benchmarks.llama_peer import LlamaPeer, cpu_features, start_llama
from benchmarks.memory import measure_memory
from benchmarks.pagewarden_peer import start_pagewarden
from benchmarks.report import Report, cpu_name
from benchmarks.throughput import SENTENCE, check_agreement, measure_rates
from benchmarks.workloads import WORKLOADS, Workload


def _parse_workloads(context: click.Context, option: click.Parameter, text: str) -> list[Workload]:
    try:
        return [WORKLOADS[name.strip()] for name in dict.fromkeys(text.split(","))]
    except KeyError as unknown:
        raise click.BadParameter(f"{unknown} is not one of {', '.join(WORKLOADS)}.") from None


def _check_folder(
    context: click.Context, option: click.Parameter, path: Path | None
) -> Path | None:
    if path and not path.parent.is_dir():
        raise click.BadParameter(f"the folder {path.parent} does not exist.")
    return path


@click.command(context_settings={"show_default": True})
@model_option
@click.option(
    "--llama-server",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A natively built llama-server, to compare with.",
)
@threads_option
@click.option("--runs", type=click.IntRange(3, 100), default=3, help="The median is reported.")
@click.option(
    "--workloads", default=",".join(WORKLOADS), callback=_parse_workloads, help="Comma-separated."
)
@click.option(
    "--memory/--no-memory",
    default=sys.platform == "linux",
    help="Also measure the worker's memory. Linux only.",
)
@click.option(
    "--json",
    "json_path",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    callback=_check_folder,
    help="Write every run's figure here too.",
)
def main(memory: bool, json_path: Path | None, **options: Any) -> None:
    """Measure pagewarden's tokens a second, alone or beside llama-server."""
    report = run(_compare(**options))
    if memory:
        progress("Measuring the worker's memory")
        figures = run(measure_memory(options["model"], options["threads"]))
        report = dataclasses.replace(report, memory=figures)
    click.echo(report.to_markdown())
    if json_path:
        json_path.write_text(json.dumps(report.to_json(), indent=2) + "\n")


async def _compare(
    model: str, llama_server: Path | None, threads: int, runs: int, workloads: Sequence[Workload]
) -> Report:
    async with AsyncExitStack() as servers:
        progress("Starting pagewarden")
        ours = await servers.enter_async_context(start_pagewarden(model, threads))
        info = await ours.client.model_info()
        others: list[LlamaPeer] = []
        features = None
        if llama_server:
            progress("Starting llama-server")
            checkpoint = Checkpoint.find(model)
            gguf = cached_gguf(checkpoint)
            features = await cpu_features(llama_server, gguf)
            for unified in (False, True):
                starting = start_llama(llama_server, gguf, threads, workloads, unified=unified)
                others.append(await servers.enter_async_context(starting))
            await check_agreement(ours, others, checkpoint.encode(SENTENCE))
        rates = await measure_rates(
            [ours, *others], workloads, runs=runs, vocab_size=info.vocab_size, progress=progress
        )
    return Report(info.model, cpu_name(), threads, info.attention, features, rates)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
