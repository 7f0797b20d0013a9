"""Whether tenants get their shares of a server with four running places and a queue of 32.

Every request has 16 tokens of prompt and 8 to 24 of answer. First, two tenants of weights 2 and 1
keep 12 requests open each. Then one floods at the highest priority, with Poisson arrivals at ten
times the rate that was served, while a quiet one sends 100 requests, one after another.
"""

import asyncio
import random
import secrets
import tempfile
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple, NoReturn

import click

from benchmarks.harness.callers import calling
from benchmarks.harness.command import model_option, progress, run, threads_option
from benchmarks.harness.pagewarden_peer import start_pagewarden
from benchmarks.harness.table import spread, table
from pagewarden import AsyncClient, CacheBusyError

SETTINGS = {"double": "weight = 2", "flood": "", "quiet": "", "ops": "operator = true"}
OVERLOAD, QUIET_REQUESTS, MEAN_TOKENS = 10, 100, 16
_rng = random.Random(0)


class Times(NamedTuple):
    waited: float
    ran: float


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@click.option("--seconds", type=click.FloatRange(5, 600), default=40, help="For the weights.")
def main(model: str, threads: int, seconds: float) -> None:
    keys = {tenant: secrets.token_hex(16) for tenant in SETTINGS}
    tables = (f'[tenants.{name}]\nkeys = ["{keys[name]}"]\n{SETTINGS[name]}\n' for name in keys)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "tenants.toml")).write_text("".join(tables))
        click.echo(run(_measure(model, threads, seconds, path, keys.values())))


async def _measure(
    model: str, threads: int, seconds: float, path: Path, keys: Iterable[str]
) -> str:
    async with AsyncExitStack() as stack:
        flags = ("--max-running", 4, "--max-queue", 32, "--tenants-file", path)
        peer = await stack.enter_async_context(start_pagewarden(model, threads, *flags))
        double, flood, quiet, ops = [
            await stack.enter_async_context(AsyncClient(peer.address, api_key=key)) for key in keys
        ]

        async with calling(ops, (_saturate(each) for each in (double, flood) for _ in range(12))):
            await asyncio.sleep(2)
            before = await _tokens(ops)
            await asyncio.sleep(seconds)
            got = {tenant: count - before[tenant] for tenant, count in (await _tokens(ops)).items()}
        capacity = sum(got.values()) / seconds / MEAN_TOKENS
        progress(f"Capacity: about {capacity:.1f} requests a second")

        flooded: list[Times] = []
        answered = []
        async with calling(ops, [_flood(flood, OVERLOAD * capacity, flooded)]):
            await asyncio.sleep(2)
            for _ in range(QUIET_REQUESTS):
                with suppress(CacheBusyError):
                    answered.append(await _ask(quiet))

    ratio = got["double"] / got["flood"]
    return table(
        [
            ["Measure", "Figure"],
            ["Tokens at weights 2 and 1", f"{got['double']} and {got['flood']}: {ratio:.2f}"],
            ["Quiet requests that finished", f"{len(answered)} of {QUIET_REQUESTS}"],
            ["Seconds that they waited", spread([each.waited for each in answered], ".3f")],
            ["Seconds that the flood's ran", spread([each.ran for each in flooded], ".3f")],
            ["Seconds that the flood's waited", f"{median(each.waited for each in flooded):.1f}"],
        ]
    )


async def _tokens(operator: AsyncClient) -> dict[str, int]:
    return {each.tenant: each.completion_tokens for each in (await operator.cache_stats()).tenants}


async def _ask(client: AsyncClient, priority: int = 0) -> Times:
    start = time.perf_counter()
    completion = await client.complete(
        prompt_ids=_rng.choices(range(100, 300), k=16),
        max_tokens=_rng.randint(MEAN_TOKENS - 8, MEAN_TOKENS + 8),
        ignore_eos=True,
        priority=priority,
    )
    waited = completion.choices[0].usage.queue_time.ToTimedelta().total_seconds()
    return Times(waited, time.perf_counter() - start - waited)


async def _saturate(client: AsyncClient) -> NoReturn:
    while True:
        await _ask(client)


async def _flood(client: AsyncClient, per_second: float, served: list[Times]) -> NoReturn:
    async def ask() -> None:
        with suppress(CacheBusyError):
            served.append(await _ask(client, priority=2**31 - 1))

    due = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        while True:
            due += _rng.expovariate(per_second)
            await asyncio.sleep(due - time.monotonic())
            requests.create_task(ask())


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.tenants")
