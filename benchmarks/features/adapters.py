"""What LoRA adapters cost in speed, when every step mixes them.

One server has eight adapters of rank 16, on all seven projections of every layer, and spreads the
batch workload's sixteen streams over them. Another has none. They take turns on the same prompts.
"""

import asyncio
import json
import random
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import mean

import click
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from benchmarks.compare.throughput import in_turn
from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.command import flags_option, model_option, progress, run, threads_option
from benchmarks.harness.latency import decode_rate
from benchmarks.harness.pagewarden_peer import PagewardenPeer, start_pagewarden
from benchmarks.harness.table import spread, table
from benchmarks.harness.workloads import WARM_UP, WORKLOADS, Workload

WORKLOAD = WORKLOADS["batch"]
RANK = 16
NAMES = [f"adapter-{number}" for number in range(8)]


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@flags_option
@click.option("--runs", type=click.IntRange(1, 100), default=7, help="The median is reported.")
def main(model: str, threads: int, flags: list[str], runs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        click.echo(run(_compare(model, threads, flags, runs, Path(folder))))


async def _compare(model: str, threads: int, flags: list[str], runs: int, folder: Path) -> str:
    rng = random.Random(0)
    rates: list[list[tuple[float, float]]] = [[], []]
    async with AsyncExitStack() as servers:
        base = await servers.enter_async_context(start_pagewarden(model, threads, *flags))
        for seed, name in enumerate(NAMES):
            _write_adapter(Checkpoint.find(model), folder / name, seed)
        flags = [*flags, *(f"--adapter={name}={folder / name}" for name in NAMES)]
        adapted = await servers.enter_async_context(start_pagewarden(model, threads, *flags))
        sides = [(base, [""]), (adapted, NAMES)]
        vocab_size = (await base.client.model_info()).vocab_size
        for side in sides:
            await _rates(*side, WARM_UP, WARM_UP.draw_prompts(rng, vocab_size))
        for turn in range(runs):
            prompts = WORKLOAD.draw_prompts(rng, vocab_size)
            for index in in_turn(range(2), turn):
                rates[index].append(await _rates(*sides[index], WORKLOAD, prompts))
            progress(f"{turn + 1}/{runs}")

    rows = [["Tokens a second", "No adapters", "Eight adapters", "Ratio, run by run"]]
    for column, label in enumerate(("With the prompts' time", "From each first token")):
        none, eight = ([each[column] for each in side] for side in rates)
        ratios = [ours / theirs for theirs, ours in zip(none, eight, strict=True)]
        rows.append([label, spread(none, ".0f"), spread(eight, ".0f"), spread(ratios, ".2f")])
    return f"Median (lowest-highest).\n\n{table(rows)}"


async def _rates(
    peer: PagewardenPeer, adapters: list[str], workload: Workload, prompts: list[list[int]]
) -> tuple[float, float]:
    started = time.perf_counter()
    answers = await asyncio.gather(
        *(
            peer.answer(
                prompt_ids=prompt,
                adapter=adapters[index % len(adapters)],
                max_tokens=workload.output,
                temperature=0,
                ignore_eos=True,
            )
            for index, prompt in enumerate(prompts)
        )
    )
    whole = workload.counted_tokens / (time.perf_counter() - started)
    return whole, workload.streams * mean(decode_rate(answer.arrivals) for answer in answers)


def _write_adapter(base: Checkpoint, folder: Path, seed: int) -> None:
    """Random, and in float32, as PEFT saves one."""
    rng, tensors = np.random.default_rng(seed), {}
    for shard in base.shards:
        with safe_open(shard, "numpy") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        for name, shape in shapes.items():
            if name.endswith("_proj.weight"):
                module = f"base_model.model.{name.removesuffix('.weight')}"
                for half, size in {"A": (RANK, shape[1]), "B": (shape[0], RANK)}.items():
                    values = 0.02 * rng.standard_normal(size, np.float32)
                    tensors[f"{module}.lora_{half}.weight"] = values
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.adapters")
