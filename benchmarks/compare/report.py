"""The figures of one benchmark, as Markdown and as JSON."""

import dataclasses
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.compare.limits import Ceiling, Limits
from benchmarks.compare.throughput import Runs
from benchmarks.features.memory import WorkerMemory
from benchmarks.harness import pagewarden_peer
from benchmarks.harness.latency import Latency
from benchmarks.harness.table import spread, table


@dataclass(frozen=True, slots=True)
class Report:
    model: str
    quantize: str | None
    cpu: str
    threads: int
    attention: str
    llama_features: list[str] | None
    runs: Runs
    resident: dict[str, int]  # bytes, by server
    limits: Limits | None
    ceilings: dict[str, Ceiling]  # by workload
    memory: WorkerMemory | None = None

    def rates(self, workload: str) -> dict[str, list[float]]:
        return {name: [run.rate for run in runs] for name, runs in self.runs[workload].items()}

    def latencies(self, workload: str) -> dict[str, Latency]:
        return {
            name: Latency.of([stream for run in runs for stream in run.streams])
            for name, runs in self.runs[workload].items()
        }

    def ratio(self, workload: str) -> float | None:
        """Our median over llama-server's better median. None if we ran alone."""
        medians = {name: median(rates) for name, rates in self.rates(workload).items()}
        ours = medians.pop(pagewarden_peer.NAME)
        return ours / max(medians.values()) if medians else None

    def share(self, workload: str) -> float:
        """Our median over the most that the machine's limits allow."""
        return median(self.rates(workload)[pagewarden_peer.NAME]) / self.ceilings[workload].rate

    def to_json(self) -> dict[str, Any]:
        figures = dataclasses.asdict(self)
        del figures["runs"]  # thousands of arrivals
        figures["rates"] = {workload: self.rates(workload) for workload in self.runs}
        figures["ratios"] = {workload: self.ratio(workload) for workload in self.runs}
        figures["shares"] = {workload: self.share(workload) for workload in self.ceilings}
        figures["latencies"] = {
            workload: {
                name: dataclasses.asdict(each) for name, each in self.latencies(workload).items()
            }
            for workload in self.runs
        }
        if self.memory:
            figures["memory"]["resident_multiple"] = self.memory.resident_multiple
            figures["memory"]["peak_multiple"] = self.memory.peak_multiple
        return figures

    def to_markdown(self) -> str:
        count = len(next(iter(self.runs.values()))[pagewarden_peer.NAME])
        setup = [
            f"- Model: {self.model}; weights: {self.quantize or '16-bit'}",
            f"- CPU: {self.cpu}; threads: {self.threads}; runs: {count}",
            f"- pagewarden's back end: {self.attention}",
        ]
        if self.llama_features is not None:
            setup.append(f"- llama-server uses: {' '.join(self.llama_features)}")
        parts = ["\n".join(setup), "Tokens a second: median (lowest-highest).", self._rate_table()]
        parts += ["Milliseconds to the first token, and between tokens.", self._latency_table()]
        if self.limits:
            parts += [
                f"The machine reads {self.limits.bandwidth / 1e9:.1f} GB/s and computes "
                f"{self.limits.arithmetic / 1e9:.0f} GFLOP/s in float32.",
                self._limit_table(),
            ]
        sizes = [[name, f"{size / 2**20:.0f}"] for name, size in self.resident.items()]
        parts += ["Memory after the last run.", table([["Server", "Resident MiB"], *sizes])]
        if self.memory:
            parts += ["The worker's memory.", _memory_table(self.memory)]
        return "\n\n".join(parts)

    def _rate_table(self) -> str:
        names = list(next(iter(self.runs.values())))
        rows = [["Workload", *names, *(["Ratio to the better"] if len(names) > 1 else [])]]
        for workload in self.runs:
            cells = [spread(rates, ".1f") for rates in self.rates(workload).values()]
            ratio = self.ratio(workload)
            rows.append([workload, *cells, *([] if ratio is None else [f"{ratio:.2f}"])])
        return table(rows)

    def _latency_table(self) -> str:
        rows = [["Workload", "Server", "First, median", "p99", "Between, median", "p99"]]
        for workload in self.runs:
            for name, latency in self.latencies(workload).items():
                times = dataclasses.astuple(latency)
                cells = ["" if each is None else f"{1000 * each:.1f}" for each in times]
                rows.append([workload, name, *cells])
        return table(rows)

    def _limit_table(self) -> str:
        rows = [["Workload", "Limit, tokens a second", "Set by", "pagewarden's share"]]
        for workload, limit in self.ceilings.items():
            rows.append(
                [workload, f"{limit.rate:.0f}", limit.set_by, f"{self.share(workload):.0%}"]
            )
        return table(rows)


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"^model name\s*: (.+)", text, re.MULTILINE)
    return name[1] if name else platform.machine()


def _memory_table(memory: WorkerMemory) -> str:
    def row(label: str, size: int, multiple: float | None = None) -> list[str]:
        return [label, f"{size / 2**20:.0f}", "" if multiple is None else f"{multiple:.2f}"]

    return table(
        [
            ["", "MiB", "Beyond the pool and torch, in checkpoints"],
            row("Resident", memory.resident, memory.resident_multiple),
            row("Peak", memory.peak, memory.peak_multiple),
            row("Pool, as written", memory.pool),
            row("Bare `import torch`", memory.bare_torch),
            row("Checkpoint", memory.checkpoint),
        ]
    )
