"""Measures pagewarden's speed and memory, alone or beside llama-server and OpenVINO GenAI.

Given a GGUF file, every server runs that file. Given safetensors, the peers run a copy in F16, or
in Q8_0 or Q4_0 to match --quantize. A peer runs in each of its configurations, and a ratio is to
the best of them.

The servers have the same threads, and take turns on the same random token ids, which are new in
each run. A turn starts once all are idle. Decoding ignores end-of-sequence tokens, streams, and is
greedy but for `sampled`. A rate is tokens over wall time, after a warm-up. The exception is `long`:
each server reads its 4,096-token prompt once, and the rate is from a run's first token to its last.

A share of the bandwidth counts the weights and the cache that a token reads, from a stream's first
token to its last. It can pass 100% where the processor's cache keeps part of a small model.

Memory is what a server's processes have resident after the last run. A peer's includes its whole
cache, sized for the workloads. pagewarden's includes the pages that it has written.
"""

import dataclasses
import shlex
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Any

import click

from benchmarks.compare import llama_peer, openvino_peer
from benchmarks.compare.agreement import check_agreement
from benchmarks.compare.field import Contender, Field
from benchmarks.compare.gguf_export import cached_gguf
from benchmarks.compare.limits import measure_limits
from benchmarks.compare.report import Report, cpu_name
from benchmarks.compare.throughput import measure
from benchmarks.features.memory import measure_footprint
from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.command import (
    flags_option,
    model_option,
    progress,
    run,
    some_of,
    threads_option,
)
from benchmarks.harness.pagewarden_peer import NAME
from benchmarks.harness.saving import json_option, save
from benchmarks.harness.sizes import Sizes
from benchmarks.harness.workloads import WORKLOADS

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_PEER_TYPES = {None: "F16", "int8": "Q8_0", "int4": "Q4_0"}
# Not resolved: an environment's Python is a link, and works only by that name.
_program_option = partial(
    click.option, type=_FILE, callback=lambda _, __, path: path and path.absolute()
)


def _read_contenders(
    context: click.Context, option: click.Parameter, texts: Sequence[str]
) -> list[Contender]:
    try:
        contenders = [Contender.parse(text) for text in texts]
    except ValueError as error:
        raise click.BadParameter(f"{error}.") from None
    names = [NAME, *(each.name for each in contenders)]
    for name in names:
        if names.count(name) > 1 or name.startswith((llama_peer.NAME, openvino_peer.NAME)):
            raise click.BadParameter(f"the name {name!r} is taken.")
    return contenders


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@click.option("--quantize", type=click.Choice(["int8", "int4"]), help="For safetensors.")
@flags_option
@click.option(
    "--also",
    multiple=True,
    callback=_read_contenders,
    metavar='"NAME=[PYTHON] [FLAGS]"',
    help="Another pagewarden, with only these flags, among which may be --model. Repeatable.",
)
@_program_option("--llama-server", help="A natively built llama-server, to compare with.")
@some_of("--llama-configs", llama_peer.CONFIGURATIONS, "Comma-separated. unified is its -kvu.")
@_program_option("--openvino", help="A Python that has openvino-genai, to compare with.")
@some_of("--openvino-configs", openvino_peer.CONFIGURATIONS, "Comma-separated: a step's tokens.")
@click.option("--openvino-model", type=_FILE, help="The same weights in F16: it cannot read BF16.")
@threads_option
@click.option("--runs", type=click.IntRange(1, 100), default=3, help="The median is reported.")
@some_of("--workloads", WORKLOADS, "Comma-separated.")
@click.option(
    "--limits/--no-limits",
    "with_limits",
    default=True,
    help="Also measure the machine's limits. Needs a C compiler.",
)
@click.option(
    "--memory/--no-memory",
    default=sys.platform == "linux",
    help="Also time a start and break down the memory, on a server of its own. Linux only.",
)
@json_option
def main(flags: Sequence[str], memory: bool, json_path: Path | None, **options: Any) -> None:
    if options["quantize"]:
        if Path(options["model"]).is_file():
            raise click.UsageError("The peers would not match --quantize here. Put it in --flags.")
        flags = ["--quantize", options["quantize"], *flags]
    report = run(_compare(flags=flags, **options))
    if memory:
        progress("Measuring pagewarden's memory")
        footprint = run(measure_footprint(options["model"], report.threads, flags))
        report = dataclasses.replace(report, memory=footprint)
    click.echo(report.to_markdown())
    save(json_path, report.to_json())


async def _compare(
    model: str,
    quantize: str | None,
    flags: Sequence[str],
    also: Sequence[Contender],
    llama_server: Path | None,
    llama_configs: Sequence[str],
    openvino: Path | None,
    openvino_configs: Sequence[str],
    openvino_model: Path | None,
    threads: int,
    runs: int,
    workloads: Sequence[str],
    with_limits: bool,
) -> Report:
    chosen = [WORKLOADS[name] for name in workloads]
    limits = measure_limits(threads) if with_limits else None
    async with AsyncExitStack() as stack:
        field = Field(stack, threads, chosen)
        ours = await field.add_pagewarden(model, Contender(NAME, flags))
        rivals = [await field.add_pagewarden(model, each) for each in also]
        if llama_server:
            await field.add_llama(llama_server, _gguf(model, quantize), llama_configs)
        llamas = field.servers[1 + len(rivals) :]
        if openvino:
            gguf = openvino_model or _gguf(model, quantize)
            await field.add_openvino(openvino, gguf, openvino_configs)
        as_stored = not any(flag.startswith("--quantize") for flag in flags)
        # OpenVINO's weights only approximate those of a K-quant.
        others = [each for each in field.servers[1:] if each not in llamas]
        shortfalls = await check_agreement(ours, llamas, same_weights=as_stored)
        shortfalls |= await check_agreement(ours, others, same_weights=False)
        info = await ours.client.model_info()
        results = await measure(
            field.servers, chosen, runs=runs, vocab_size=info.vocab_size, progress=progress
        )
        resident = {each.program.name: each.program.resident_bytes() for each in field.servers}

    sizes = dict.fromkeys(resident, Sizes.of(model, ["--quantize", quantize or "none"]))
    sizes |= {each.name: Sizes.of(model, each.flags) for each in [Contender(NAME, flags), *also]}
    return Report(
        model=info.model,
        flags=shlex.join(flags),
        cpu=cpu_name(),
        threads=threads,
        notes=field.notes,
        peers=field.peers,
        runs=results,
        bytes_read={
            each.name: {name: size.read_in_decoding(each) for name, size in sizes.items()}
            for each in chosen
            if each.streams == 1 and each.output > 1
        },
        shortfalls=shortfalls,
        resident=resident,
        limits=limits,
    )


def _gguf(model: str, quantize: str | None) -> Path:
    if (path := Path(model).expanduser()).is_file():
        return path
    return cached_gguf(Checkpoint.find(model), _PEER_TYPES[quantize])


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.compare")
