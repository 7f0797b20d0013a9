"""The scheduler's CPU time for each generated token, as pool, queue, streams and tenants grow.

The real Scheduler runs in this process, with no model: a step's result is a ready-made array.
Prompts and budgets are 32 to 96 tokens, all different. Each request that ends is replaced by a new
one, of the next tenant in rotation, so the number that are live stays fixed. The queue waits for a
running slot, or in a tight pool for pages. Timing starts once the prefix cache has filled the pool,
so that every new page evicts one. It covers submitting, planning and applying. The sizes take
turns, and each is compared with the first of its group in the same turn.
"""

import random
import time
from array import array
from dataclasses import asdict, dataclass, replace
from itertools import cycle
from pathlib import Path

import click

from benchmarks.compare.report import cpu_name
from benchmarks.compare.throughput import in_turn
from benchmarks.harness.saving import json_option, save
from benchmarks.harness.table import spread, table
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.options import RequestSpec
from pagewarden_engine.protocol.step import StepResult
from pagewarden_engine.scheduling.config import SchedulerConfig
from pagewarden_engine.scheduling.scheduler import Scheduler

_PAGE_SIZE = 16
_STEP_TOKENS = 512  # room for the most streams' decodes, and the prefill that replaces them
_LENGTHS = (32, 96)
_VOCABULARY = range(50_000)
_STEP_SECONDS = 0.01  # on the scheduler's clock


@dataclass(frozen=True, slots=True)
class Size:
    pages: int
    queue: int
    streams: int
    tenants: int = 1


BASE = Size(pages=2048, queue=32, streams=16)  # ten times the streams still fit in this pool
CROWD = replace(BASE, queue=1000, tenants=10)
TIGHT = replace(CROWD, pages=100)
GROUPS = [
    {
        "base": BASE,
        "pool x10": replace(BASE, pages=10 * BASE.pages),
        "queue x10": replace(BASE, queue=10 * BASE.queue),
        "streams x10": replace(BASE, streams=10 * BASE.streams),
    },
    {"tenants": CROWD, "tenants x100": replace(CROWD, tenants=1000)},
    {"tight": TIGHT, "tight, tenants x100": replace(TIGHT, tenants=1000)},
]
SIZES = {name: size for group in GROUPS for name, size in group.items()}


class SteadyLoad:
    def __init__(self, size: Size) -> None:
        self.scheduler = Scheduler(
            SchedulerConfig(
                total_pages=size.pages,
                cache=CacheSpec(_PAGE_SIZE),
                step_tokens=_STEP_TOKENS,
                max_running=size.streams,
                max_queue=size.streams + size.queue,
                scoring_rows=0,
            )
        )
        self._live = size.streams + size.queue
        self._rng = random.Random(0)
        self._now = 0.0
        self._tenants = cycle(f"team-{number}" for number in range(size.tenants))
        # Prompts are as long as outputs, so this writes the whole pool and then half of it again.
        self.seconds_per_token(size.pages * _PAGE_SIZE * 3 // 4)

    def seconds_per_token(self, tokens: int) -> float:
        """Runs until at least so many more tokens are generated."""
        scheduler, totals = self.scheduler, self.scheduler.totals
        arrivals = [self._new_request() for _ in range(self._live + tokens // _LENGTHS[0])]
        drawn = array("i", self._rng.choices(_VOCABULARY, k=_STEP_TOKENS))
        before, start = totals.completion_tokens, time.process_time()
        while totals.completion_tokens - before < tokens:
            for _ in range(self._live - len(scheduler.running) - len(scheduler.waiting)):
                scheduler.submit(replace(arrivals.pop(), tenant=next(self._tenants)), self._now)
            plan = scheduler.plan(self._now)
            assert plan is not None  # requests are running, and no step is in flight
            self._now += _STEP_SECONDS
            scheduler.apply(StepResult(drawn[: len(plan.draws.requests)]), self._now)
            scheduler.changed.clear()
            scheduler.urgent.clear()
        return (time.process_time() - start) / (totals.completion_tokens - before)

    def _new_request(self) -> RequestSpec:
        prompt = self._rng.choices(_VOCABULARY, k=self._rng.randint(*_LENGTHS))
        return RequestSpec((prompt,), self._rng.randint(*_LENGTHS), max_queue_time=3600)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--tokens", type=click.IntRange(1000, 10**6), default=20_000, help="In each run.")
@click.option("--runs", type=click.IntRange(3, 100), default=7, help="The median is reported.")
@json_option
def main(tokens: int, runs: int, json_path: Path | None) -> None:
    loads = {name: SteadyLoad(size) for name, size in SIZES.items()}
    costs: dict[str, list[float]] = {name: [] for name in SIZES}
    for turn in range(runs):
        for name in in_turn(list(SIZES), turn):
            costs[name].append(1e6 * loads[name].seconds_per_token(tokens))

    rows = [["Size", "Pages", "Queue", "Streams", "Tenants", "CPU µs a token", "Over the first"]]
    figures = {}
    for name, size in SIZES.items():
        first = next(next(iter(group)) for group in GROUPS if name in group)
        ratios = [cost / base for cost, base in zip(costs[name], costs[first], strict=True)]
        counts = map(str, asdict(size).values())
        rows.append([name, *counts, spread(costs[name], ".1f"), spread(ratios, ".2f")])
        figures[name] = {**asdict(size), "microseconds_per_token": costs[name], "ratios": ratios}
    click.echo(f"Median (lowest-highest) of {runs}.\n\n{table(rows)}")
    save(json_path, {"cpu": cpu_name(), "sizes": figures})


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.scheduling")
