"""The figures of one benchmark, as Markdown and as JSON."""

import dataclasses
import platform
import re
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import pagewarden_peer
from benchmarks.memory import WorkerMemory
from benchmarks.table import table
from benchmarks.throughput import Rates


@dataclass(frozen=True, slots=True)
class Report:
    model: str
    cpu: str
    threads: int
    attention: str
    llama_features: list[str] | None
    rates: Rates
    memory: WorkerMemory | None = None

    def ratio(self, workload: str) -> float | None:
        """Our median over llama-server's better median. None if we ran alone."""
        medians = {name: median(runs) for name, runs in self.rates[workload].items()}
        ours = medians.pop(pagewarden_peer.NAME)
        return ours / max(medians.values()) if medians else None

    def to_json(self) -> dict[str, Any]:
        figures = dataclasses.asdict(self)
        figures["ratios"] = {workload: self.ratio(workload) for workload in self.rates}
        if self.memory:
            figures["memory"]["resident_multiple"] = self.memory.resident_multiple
            figures["memory"]["peak_multiple"] = self.memory.peak_multiple
        return figures

    def to_markdown(self) -> str:
        setup = [
            f"- Model: {self.model}",
            f"- CPU: {self.cpu}; threads: {self.threads}",
            f"- pagewarden's back end: {self.attention}",
        ]
        if self.llama_features is not None:
            setup.append(f"- llama-server uses: {' '.join(self.llama_features)}")
        parts = ["\n".join(setup), "Tokens a second: median (lowest-highest).", self._rate_table()]
        if self.memory:
            parts += ["The worker's memory.", _memory_table(self.memory)]
        return "\n\n".join(parts)

    def _rate_table(self) -> str:
        names = list(next(iter(self.rates.values())))
        rows = [["Workload", *names, *(["Ratio to the better"] if len(names) > 1 else [])]]
        for workload, by_server in self.rates.items():
            cells = [
                f"{median(runs):.1f} ({min(runs):.0f}-{max(runs):.0f})"
                for runs in by_server.values()
            ]
            ratio = self.ratio(workload)
            rows.append([workload, *cells, *([] if ratio is None else [f"{ratio:.2f}"])])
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
