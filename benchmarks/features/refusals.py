"""What refusals cost a server with eight running places and a queue of four.

Requests ask for 1,024 tokens, and stop at random after about 48. At saturation, twelve callers keep
the places and the queue full, and none is refused. Each other kind of load takes turns with that.
"""

import asyncio
import random
from collections import defaultdict
from dataclasses import dataclass
from statistics import median
from typing import NoReturn

import click
import psutil

from benchmarks.compare.throughput import in_turn
from benchmarks.harness.callers import calling, output_rate
from benchmarks.harness.command import model_option, progress, run, some_of, threads_option
from benchmarks.harness.pagewarden_peer import start_pagewarden
from benchmarks.harness.prose import prose
from benchmarks.harness.table import spread, table
from pagewarden import AsyncClient, CacheBusyError

MAX_RUNNING, MAX_QUEUE, MEAN_TOKENS = 8, 4, 48
_SETTLING = 3  # seconds


@dataclass(frozen=True, slots=True)
class Callers:
    count: int
    obey: bool = True  # the retry delay. Otherwise they come back at once.
    max_queue_time: float = 60
    padding: int = 0  # bytes of text that truncation drops again


LOADS = {
    "obeying": Callers(48),
    "obeying-no-wait": Callers(24, max_queue_time=0),
    "hammering": Callers(48, obey=False),
    "hammering-long": Callers(48, obey=False, padding=30_000),
}
_SATURATED = Callers(MAX_RUNNING + MAX_QUEUE)
_rng = random.Random(0)


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@some_of("--loads", LOADS, "Callers that obey the retry delay, or come back at once.")
@click.option("--runs", type=click.IntRange(1, 100), default=3, help="The median is reported.")
@click.option("--seconds", type=click.FloatRange(5, 600), default=15, help="In each run.")
def main(model: str, threads: int, loads: list[str], runs: int, seconds: float) -> None:
    chosen = {"saturated": _SATURATED} | {name: LOADS[name] for name in loads}
    click.echo(run(_measure(model, threads, chosen, runs, seconds)))


async def _measure(
    model: str, threads: int, loads: dict[str, Callers], runs: int, seconds: float
) -> str:
    rates, cores, delays = (defaultdict[str, list[float]](list) for _ in range(3))
    flags = ("--max-running", MAX_RUNNING, "--max-queue", MAX_QUEUE, "--max-context", 1040)
    async with start_pagewarden(model, threads, *flags) as peer:
        client, server = peer.client, psutil.Process(peer.program.process.pid)
        vocabulary = range((await client.model_info()).vocab_size)
        stops = _rng.sample(vocabulary, len(vocabulary) // MEAN_TOKENS)[:1024]
        for turn in range(runs):
            for name in in_turn(list(loads), turn):
                load, told = loads[name], list[float]()
                async with calling(
                    client, (_call(client, load, stops, told) for _ in range(load.count))
                ):
                    await asyncio.sleep(_SETTLING)
                    told.clear()
                    server.cpu_percent()
                    rates[name].append(await output_rate(client, seconds))
                    cores[name].append(server.cpu_percent())
                    delays[name] += told
                progress(f"{name}: {rates[name][-1]:.0f} tokens a second")

    rows = [["Load", "Tokens a second", "Of saturated", "Refusals a second", "Delay", "Server CPU"]]
    for name, each in rates.items():
        ratios = [rate / most for rate, most in zip(each, rates["saturated"], strict=True)]
        refusals = f"{len(delays[name]) / runs / seconds:.0f}"
        delay, cpu = f"{median(delays[name] or [0]):.2f} s", f"{median(cores[name]):.0f}%"
        rows.append([name, spread(each, ".0f"), spread(ratios, ".2f"), refusals, delay, cpu])
    return table(rows)


async def _call(
    client: AsyncClient, load: Callers, stops: list[int], told: list[float]
) -> NoReturn:
    padding = prose()[: load.padding]
    while True:
        try:
            await client.complete(
                f"{padding} {_rng.randrange(10**13, 10**14)}.",
                max_tokens=1024,
                truncation="keep_end",
                temperature=100,  # so that every token is as likely as any other
                top_k=0,
                top_p=1,
                stop_token_ids=stops,
                max_queue_time=load.max_queue_time,
            )
        except CacheBusyError as refusal:
            told.append(refusal.retry_after or 0)
            await asyncio.sleep(told[-1] * load.obey)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.refusals")
