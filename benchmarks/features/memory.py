"""Measures what the worker holds beyond the KV pool and torch itself.

Only the written part of a pool is resident, and that is hard to know from outside. So this starts
a server of its own, with a pool that one long prompt fills.
"""

import random
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.compare.throughput import run_once
from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.pagewarden_peer import start_pagewarden
from benchmarks.harness.processes import running
from benchmarks.harness.workloads import WARM_UP, WORKLOADS

_PAGE_SIZE = 16
_BARE_TORCH = "import time, torch; print('torch imported', flush=True); time.sleep(600)"


@dataclass(frozen=True, slots=True)
class WorkerMemory:
    """In bytes."""

    resident: int  # after a long prefill and a batch of decodes
    peak_loading: int  # before any request, so with no pool yet
    peak: int
    pool: int  # the part that was written
    bare_torch: int
    checkpoint: int

    @property
    def resident_multiple(self) -> float:
        return (self.resident - self.pool - self.bare_torch) / self.checkpoint

    @property
    def peak_multiple(self) -> float:
        return (max(self.peak_loading, self.peak - self.pool) - self.bare_torch) / self.checkpoint


async def measure_memory(model: str, threads: int, *flags: object) -> WorkerMemory:
    prefill = WORKLOADS["prefill"]
    pages = -(-prefill.stream_length // _PAGE_SIZE)
    pool = ["--page-size", _PAGE_SIZE, "--cache-pages", pages]
    async with start_pagewarden(model, threads, *pool, *flags) as server:
        worker = max(server.program.descendants(), key=lambda child: child.memory_info().rss)
        peak_loading = _peak_resident(worker)
        vocab_size = (await server.client.model_info()).vocab_size
        for workload in (prefill, WARM_UP):
            await run_once(server, workload, workload.draw_prompts(random.Random(0), vocab_size))
        resident, peak = worker.memory_info().rss, _peak_resident(worker)

    checkpoint = Checkpoint.find(model)
    return WorkerMemory(
        resident=resident,
        peak_loading=peak_loading,
        peak=peak,
        pool=prefill.prompt * checkpoint.cache_bytes_per_token,
        bare_torch=await _bare_torch_resident(),
        checkpoint=checkpoint.size,
    )


def _peak_resident(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    (kibibytes,) = re.findall(r"^VmHWM:\s*(\d+) kB", status, re.MULTILINE)
    return int(kibibytes) * 1024


async def _bare_torch_resident() -> int:
    with running("import torch", [sys.executable, "-c", _BARE_TORCH]) as program:

        async def imported() -> bool:
            return "torch imported" in program.log().splitlines()

        await program.wait_until(imported)
        return psutil.Process(program.process.pid).memory_info().rss
