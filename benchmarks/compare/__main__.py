"""Measures pagewarden's speed and memory, alone or beside llama-server.

The servers have the same weights and threads, and take turns on the same random token ids, which
are new in each run. Decoding is greedy, ignores end-of-sequence tokens, and streams through each
server's own API. A rate is tokens over wall time, after a warm-up. The exception is `long`: each
server reads its 4,096-token prompt once, and the rate is from a run's first token to its last.

Memory is what a server's processes have resident after the last run. llama-server's includes its
whole cache, sized for the workloads. pagewarden's includes the pages that it has written.
"""

import dataclasses
import sys
from collections.abc import Callable, Collection, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

import click

from benchmarks.compare.gguf_export import cached_gguf
from benchmarks.compare.limits import ceiling, measure_limits
from benchmarks.compare.llama_peer import CONFIGURATIONS, cpu_features, start_llama
from benchmarks.compare.report import Report, cpu_name
from benchmarks.compare.throughput import SENTENCE, check_agreement, measure
from benchmarks.features.memory import measure_memory
from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.command import model_option, progress, run, threads_option
from benchmarks.harness.pagewarden_peer import start_pagewarden
from benchmarks.harness.peer import Peer
from benchmarks.harness.saving import json_option, save
from benchmarks.harness.workloads import WORKLOADS


def _some_of(flag: str, known: Collection[str], help_text: str) -> Callable[[Any], Any]:
    def parse(context: click.Context, option: click.Parameter, text: str) -> list[str]:
        names = list(dict.fromkeys(name.strip() for name in text.split(",")))
        for name in names:
            if name not in known:
                raise click.BadParameter(f"{name!r} is not one of {', '.join(known)}.")
        return names

    return click.option(flag, default=",".join(known), callback=parse, help=help_text)


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@click.option("--quantize", type=click.Choice(["int8"]), help="llama-server then runs Q8_0.")
@click.option(
    "--llama-server",
    type=click.Path(exists=True, dir_okay=False, resolve_path=True, path_type=Path),
    help="A natively built llama-server, to compare with.",
)
@_some_of("--llama-configs", CONFIGURATIONS, "Comma-separated. unified is its -kvu.")
@threads_option
@click.option("--runs", type=click.IntRange(1, 100), default=3, help="The median is reported.")
@_some_of("--workloads", WORKLOADS, "Comma-separated.")
@click.option(
    "--limits/--no-limits",
    "with_limits",
    default=True,
    help="Also measure the machine's limits. Needs a C compiler.",
)
@click.option(
    "--memory/--no-memory",
    default=sys.platform == "linux",
    help="Also break down the worker's memory, on a server of its own. Linux only.",
)
@json_option
def main(memory: bool, json_path: Path | None, **options: Any) -> None:
    report = run(_compare(**options))
    if memory:
        progress("Measuring the worker's memory")
        flags = _serve_flags(report.quantize)
        figures = run(measure_memory(options["model"], report.threads, *flags))
        report = dataclasses.replace(report, memory=figures)
    click.echo(report.to_markdown())
    save(json_path, report.to_json())


async def _compare(
    model: str,
    quantize: str | None,
    llama_server: Path | None,
    llama_configs: Sequence[str],
    threads: int,
    runs: int,
    workloads: Sequence[str],
    with_limits: bool,
) -> Report:
    chosen = [WORKLOADS[name] for name in workloads]
    limits = measure_limits(threads) if with_limits else None
    async with AsyncExitStack() as servers:
        progress("Starting pagewarden")
        starting = start_pagewarden(model, threads, *_serve_flags(quantize))
        ours = await servers.enter_async_context(starting)
        info = await ours.client.model_info()
        checkpoint = Checkpoint.find(model)
        peers: list[Peer] = [ours]
        features = None
        if llama_server:
            progress("Starting llama-server")
            gguf = cached_gguf(checkpoint, quantized=bool(quantize))
            features = await cpu_features(llama_server, gguf)
            for configuration in llama_configs:
                llama = start_llama(llama_server, gguf, threads, chosen, configuration)
                peers.append(await servers.enter_async_context(llama))
            await check_agreement(ours, peers[1:], checkpoint.encode(SENTENCE))
        results = await measure(
            peers, chosen, runs=runs, vocab_size=info.vocab_size, progress=progress
        )
        resident = {peer.program.name: peer.program.resident_bytes() for peer in peers}

    weight_bytes = 1 if quantize else 2
    return Report(
        model=info.model,
        quantize=quantize,
        cpu=cpu_name(),
        threads=threads,
        attention=info.attention,
        llama_features=features,
        runs=results,
        resident=resident,
        limits=limits,
        ceilings={w.name: ceiling(limits, checkpoint, w, weight_bytes) for w in chosen if limits},
    )


def _serve_flags(quantize: str | None) -> list[str]:
    return ["--quantize", quantize] if quantize else []


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.compare")
