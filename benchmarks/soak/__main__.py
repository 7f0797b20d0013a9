"""Offers a server on loopback three times its capacity, cancels requests and kills its worker.

First, saturation and overload take turns, without kills, because a machine's speed drifts. That
gives the capacity, compares their completed tokens a second, and is the warm-up. Then the overload
runs unbroken, with a kill every 90 seconds. The exit status is 1 if any check fails.
"""

import asyncio
import sys
import time
from statistics import mean

import click
import psutil

from benchmarks.harness.command import model_option, progress, run, threads_option
from benchmarks.harness.pagewarden_peer import PagewardenPeer, start_pagewarden
from benchmarks.harness.table import table
from benchmarks.soak.load import MEAN_TOKENS, Load

OVERLOAD = 3
MAX_RUNNING = MAX_QUEUE = 16
KILL_EVERY = 90  # seconds
TURN_SECONDS, TURNS = 20, 4
_SETTLING = 4  # seconds at a turn's start that still belong to the one before
_EXPECTED = {"finished", "cancelled", "CACHE_BUSY"}  # every request may wait for a new worker

Check = tuple[str, str, bool]  # what, the figure, whether it passed


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@click.option("--minutes", type=click.FloatRange(1, 120), default=10, help="With kills.")
def main(model: str, threads: int, minutes: float) -> None:
    checks = run(_soak(model, threads, minutes * 60))
    rows = [[what, figure, "pass" if passed else "FAIL"] for what, figure, passed in checks]
    click.echo(table([["Check", "Figure", ""], *rows]))
    sys.exit(0 if all(passed for *_, passed in checks) else 1)


async def _soak(model: str, threads: int, seconds: float) -> list[Check]:
    flags = ("--cache-pages", 128, "--max-running", MAX_RUNNING, "--max-queue", MAX_QUEUE)
    async with start_pagewarden(model, threads, *flags) as peer:
        load = Load(peer.client, (await peer.client.model_info()).vocab_size)
        saturated, overloaded = await _compare_with_saturation(load)
        warm = _resident(peer)

        kills = 0
        offering = asyncio.create_task(load.offer(OVERLOAD * saturated / MEAN_TOKENS, seconds))
        while not (await asyncio.wait([offering], timeout=KILL_EVERY))[0]:
            # The last worker gets time to fill its pool, so that its memory can be compared.
            if (kills + 1) * KILL_EVERY <= seconds - 30:
                for worker in peer.program.descendants():
                    worker.kill()
                kills += 1
                progress(f"Killed worker {kills}. So far: {dict(load.endings)}")
        await load.settle()
        await asyncio.sleep(1)  # a closed stream ends here before it does in the server

        stats, last = await peer.client.cache_stats(), _resident(peer)
        lines = len(peer.program.log().splitlines())

    requests, held = load.endings.total(), stats.used_pages + stats.reserved_pages
    idle_pages = stats.free_pages + stats.cached_pages
    endings = ", ".join(f"{count} {name}" for name, count in load.endings.most_common())
    rates = f"{overloaded:.0f} against {saturated:.0f}"
    return [
        ("Every request ends as documented", endings, load.endings.keys() <= _EXPECTED),
        ("Each killed worker is replaced", f"{kills} kills", stats.worker_restarts == kills),
        ("The ledger balances", f"{held} held", not held and idle_pages == stats.total_pages),
        *(
            (f"The {name} grows under 5%", f"{a / 2**20:.0f} to {b / 2**20:.0f} MiB", b < 1.05 * a)
            for name, a, b in zip(("server", "worker"), warm, last, strict=True)
        ),
        ("The log is in proportion", f"{lines} lines, {requests} requests", lines <= requests + 99),
        ("Completed tokens a second stay within 10%", rates, overloaded >= 0.9 * saturated),
    ]


async def _compare_with_saturation(load: Load) -> tuple[float, float]:
    """Completed tokens a second at saturation, and under overload."""
    outstanding = MAX_RUNNING + MAX_QUEUE // 2
    began = time.monotonic()
    await load.saturate(outstanding, TURN_SECONDS)
    await load.settle()
    capacity = load.completed_rate(began + _SETTLING, began + TURN_SECONDS) / MEAN_TOKENS
    progress(f"Capacity: about {capacity:.1f} requests a second")

    starts = []
    for _ in range(TURNS):
        starts.append(time.monotonic())
        await load.saturate(outstanding, TURN_SECONDS)
        starts.append(time.monotonic())
        await load.offer(OVERLOAD * capacity, TURN_SECONDS)
    await load.settle()
    rates = [load.completed_rate(start + _SETTLING, start + TURN_SECONDS) for start in starts]
    progress(f"Saturated and overloaded in turn: {[round(rate) for rate in rates]}")
    return mean(rates[::2]), mean(rates[1::2])


def _resident(peer: PagewardenPeer) -> tuple[int, int]:
    """Bytes in the server process, and in its worker."""
    server = psutil.Process(peer.program.process.pid).memory_info().rss
    return server, sum(each.memory_info().rss for each in peer.program.descendants())


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.soak")
