"""What --overcommit gains when the pool is the limit, and what it costs when the bet is wrong.

32 callers arrive at once, each with a 16-token prompt and max_tokens 256, at a pool of 64 pages.
In one workload each stops after 32 tokens. In the other, 8 callers use all 256. Servers with and
without overcommit take turns. Any failed or shortened request ends the benchmark.
"""

import asyncio
import random
import time
from contextlib import AsyncExitStack
from statistics import median

import click

from benchmarks.harness.command import model_option, progress, run, threads_option
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.pagewarden_peer import start_pagewarden
from benchmarks.harness.peer import REQUEST_TIMEOUT
from benchmarks.harness.table import spread, table
from pagewarden import AsyncClient

ASKED = 256
FACTORS = (1, 8)
CALLERS_BY_TOKENS_USED = {32: 32, ASKED: 8}
_STOP_ID = 0


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@click.option("--runs", type=click.IntRange(3, 100), default=3, help="The median is reported.")
def main(model: str, threads: int, runs: int) -> None:
    click.echo(run(_compare(model, threads, runs)))


async def _compare(model: str, threads: int, runs: int) -> str:
    rng = random.Random(0)
    rows = [["Tokens used", *(f"--overcommit {each}" for each in FACTORS), "Ratio", "Pauses a run"]]
    async with AsyncExitStack() as servers:
        clients = []
        for factor in FACTORS:
            starting = start_pagewarden(model, threads, "--cache-pages", 64, "--overcommit", factor)
            clients.append((await servers.enter_async_context(starting)).client)
            await _rate(clients[-1], rng, callers=2, used=8)
        for used, callers in CALLERS_BY_TOKENS_USED.items():
            rates: list[list[float]] = [[], []]
            pauses = -(await clients[1].cache_stats()).paused_requests
            for turn in range(runs):
                for index in (turn % 2, 1 - turn % 2):
                    rates[index].append(await _rate(clients[index], rng, callers, used))
                    progress(f"{used} tokens, overcommit {FACTORS[index]}: {rates[index][-1]:.1f}")
            pauses += (await clients[1].cache_stats()).paused_requests
            ratio = median(rates[1]) / median(rates[0])
            figures = [spread(each, ".0f") for each in rates]
            rows.append([f"{used} of {ASKED}", *figures, f"{ratio:.2f}", f"{pauses / runs:.0f}"])
    return f"Output tokens a second: median (lowest-highest). No request failed.\n\n{table(rows)}"


async def _rate(client: AsyncClient, rng: random.Random, callers: int, used: int) -> float:
    vocabulary = range((await client.model_info()).vocab_size)

    async def call() -> None:
        completion = await client.complete(
            prompt_ids=rng.choices(vocabulary, k=16),
            max_tokens=ASKED,
            temperature=0,
            ignore_eos=True,
            # The stop token wins as soon as it is allowed, which the server cannot foresee.
            stop_token_ids=[_STOP_ID],
            logit_bias={_STOP_ID: 100},
            min_tokens=used - 1,
            max_queue_time=REQUEST_TIMEOUT,
        )
        if (count := len(completion.choices[0].token_ids)) != used:
            raise BenchmarkError(f"A request got {count} tokens, not {used}.")

    start = time.perf_counter()
    await asyncio.gather(*(call() for _ in range(callers)))
    return callers * used / (time.perf_counter() - start)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.overcommit")
