"""Measures how long `pagewarden serve` takes to start, and what it holds beyond the KV pool.

The time is from launch to SERVING: run it twice for a warm disk cache. Memory is that of the server
and its worker together. Only the written part of a pool is resident, and that is hard to know from
outside, so the pool is one that a long prompt fills. Linux only.
"""

import dataclasses
import random
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click
import psutil

from benchmarks.compare.throughput import run_once
from benchmarks.harness.command import flags_option, model_option, run, threads_option
from benchmarks.harness.pagewarden_peer import start_pagewarden
from benchmarks.harness.saving import json_option, save
from benchmarks.harness.sizes import Sizes
from benchmarks.harness.table import table
from benchmarks.harness.workloads import WARM_UP, WORKLOADS

_PAGE_SIZE = 16
_MIB = 2**20


@dataclass(frozen=True, slots=True)
class Held:
    """Bytes, less the pool."""

    resident: int  # after a long prefill and a batch of decodes
    peak_loading: int
    peak: int

    @classmethod
    def of(cls, resident: int, peak_loading: int, peak: int, pool: int = 0) -> "Held":
        """No page is written before the first request, so loading gets no credit for the pool."""
        return cls(resident - pool, peak_loading, max(peak_loading, peak - pool))


@dataclass(frozen=True, slots=True)
class Footprint:
    seconds_to_serving: float
    server: Held
    worker: Held
    pool: int  # bytes that were written
    files: int

    def to_markdown(self) -> str:
        rows = [["MiB, less the pool", "Server", "Worker", "Both", "Over the files", "Beyond them"]]
        parts = dataclasses.astuple(self.server), dataclasses.astuple(self.worker)
        for label, server, worker in zip(
            ("Resident", "Peak in loading", "Peak"), *parts, strict=True
        ):
            both = server + worker
            sizes = [f"{each / _MIB:.0f}" for each in (server, worker, both)]
            beyond = f"{(both - self.files) / _MIB:.0f}"
            rows.append([label, *sizes, f"{both / self.files:.2f}", beyond])
        return (
            f"SERVING {self.seconds_to_serving:.1f} s after launch. The weights' files take "
            f"{self.files / _MIB:.0f} MiB, and the pool {self.pool / _MIB:.0f}.\n\n{table(rows)}"
        )


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@flags_option
@threads_option
@json_option
def main(model: str, flags: Sequence[str], threads: int, json_path: Path | None) -> None:
    footprint = run(measure_footprint(model, threads, flags))
    click.echo(footprint.to_markdown())
    save(json_path, dataclasses.asdict(footprint))


async def measure_footprint(model: str, threads: int, flags: Sequence[str]) -> Footprint:
    sizes = Sizes.of(model, flags)  # any download comes before the clock starts
    prefill = WORKLOADS["prefill"]
    pages = -(-prefill.stream_length // _PAGE_SIZE)
    pool_flags = ["--page-size", _PAGE_SIZE, "--cache-pages", pages]
    launched = time.perf_counter()
    async with start_pagewarden(model, threads, *flags, *pool_flags) as peer:
        seconds = time.perf_counter() - launched
        server, worker = [psutil.Process(peer.program.process.pid)], peer.program.descendants()
        loading = [_status(each, "VmHWM") for each in (server, worker)]
        vocab_size = (await peer.client.model_info()).vocab_size
        for workload in (prefill, WARM_UP):
            await run_once(peer, workload, workload.draw_prompts(random.Random(0), vocab_size))
        pool = sizes.cache(prefill.prompt)
        return Footprint(
            seconds,
            Held.of(_status(server, "VmRSS"), loading[0], _status(server, "VmHWM")),
            Held.of(_status(worker, "VmRSS"), loading[1], _status(worker, "VmHWM"), pool),
            pool,
            sizes.files,
        )


def _status(processes: Sequence[psutil.Process], field: str) -> int:
    text = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in processes)
    return 1024 * sum(map(int, re.findall(rf"^{field}:\s*(\d+) kB", text, re.MULTILINE)))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.memory")
