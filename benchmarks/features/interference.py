"""What reading a long prompt does to a running stream, and what the stream costs the prompt.

One server reads a prompt of new random ids, alone and beside a stream that is already decoding, in
turn. The prompt's time runs from its request to its only token. The stream's gaps are the waits
between its messages, from the last one before that request to the first one after that token.
Each run beside the stream is compared with the run alone that is next to it in time.
"""

import asyncio
import random
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

import click

from benchmarks.compare.report import cpu_name
from benchmarks.compare.throughput import in_turn, run_once
from benchmarks.harness.command import model_option, progress, run, threads_option
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.pagewarden_peer import PagewardenPeer, start_pagewarden
from benchmarks.harness.peer import REQUEST_TIMEOUT
from benchmarks.harness.processes import wait_until_idle
from benchmarks.harness.saving import json_option, save
from benchmarks.harness.table import spread, table
from benchmarks.harness.workloads import WARM_UP

_STREAM_PROMPT = 16  # tokens
_HEAD_START = 4  # messages that the stream gets before the prompt is sent


@dataclass(frozen=True, slots=True)
class Pair:
    """In seconds."""

    alone: float
    beside: float
    gaps: list[float]


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@click.option("--prompt-tokens", type=click.IntRange(64), default=4096)
@click.option("--runs", type=click.IntRange(1, 100), default=3, help="Of each kind.")
@json_option
def main(model: str, threads: int, prompt_tokens: int, runs: int, json_path: Path | None) -> None:
    pairs = run(_measure(model, threads, prompt_tokens, runs))
    slowdowns = [pair.beside / pair.alone for pair in pairs]
    shares = [max(pair.gaps) / pair.alone for pair in pairs]
    rows = [
        ["", f"Median (lowest-highest) of {runs}"],
        [f"{prompt_tokens:,}-token prompt alone, s", spread([p.alone for p in pairs], ".2f")],
        ["Beside a stream, s", spread([p.beside for p in pairs], ".2f")],
        ["The prompt's slowdown", spread(slowdowns, ".2f")],
        ["The stream's median gap, ms", spread([1000 * median(p.gaps) for p in pairs], ".0f")],
        ["Its longest gap, ms", spread([1000 * max(p.gaps) for p in pairs], ".0f")],
        ["That gap over the prompt's time alone", spread(shares, ".1%")],
    ]
    click.echo(table(rows))
    setup = {"model": model, "cpu": cpu_name(), "threads": threads, "prompt_tokens": prompt_tokens}
    figures = {"slowdowns": slowdowns, "longest_gap_shares": shares}
    save(json_path, {**setup, **figures, "runs": [asdict(pair) for pair in pairs]})


async def _measure(model: str, threads: int, prompt_tokens: int, runs: int) -> list[Pair]:
    rng, pairs = random.Random(0), []
    async with start_pagewarden(model, threads) as server:
        vocab_size = (await server.client.model_info()).vocab_size
        await run_once(server, WARM_UP, WARM_UP.draw_prompts(rng, vocab_size))
        for turn in range(runs):
            for with_stream in in_turn([False, True], turn):
                prompt = rng.choices(range(vocab_size), k=prompt_tokens)
                await wait_until_idle([server.program])
                if with_stream:
                    opening = rng.choices(range(vocab_size), k=_STREAM_PROMPT)
                    beside, gaps = await _read_beside_stream(server, prompt, opening)
                else:
                    alone = await _read(server, prompt)
            pairs.append(Pair(alone, beside, gaps))
            progress(f"{turn + 1}/{runs}: alone {alone:.2f} s, beside {beside:.2f} s")
    return pairs


async def _read(server: PagewardenPeer, prompt: Sequence[int]) -> float:
    return (await server.generate(prompt, 1)).arrivals[0].seconds


async def _read_beside_stream(
    server: PagewardenPeer, prompt: Sequence[int], opening: Sequence[int]
) -> tuple[float, list[float]]:
    """Returns the prompt's seconds, and the stream's gaps meanwhile."""
    times: list[float] = []
    reading = None
    # With a token for each of the prompt's, the stream outlasts it however small the chunks are.
    async with server.client.generate(
        prompt_ids=opening,
        max_tokens=len(prompt),
        temperature=0,
        ignore_eos=True,
        timeout=REQUEST_TIMEOUT,
    ) as stream:
        async for message in stream:
            if message.token_ids:
                times.append(time.perf_counter())
                if reading and reading.done():
                    gaps = [later - earlier for earlier, later in pairwise(times)]
                    return reading.result(), gaps[_HEAD_START - 1 :]
                if len(times) == _HEAD_START:
                    reading = asyncio.create_task(_read(server, prompt))
    if reading:
        await reading
    raise BenchmarkError("The stream ended before the prompt was read.")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.interference")
