"""The figures of one benchmark, as Markdown and as JSON."""

import dataclasses
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.compare import llama_peer
from benchmarks.compare.limits import Limits
from benchmarks.compare.throughput import Runs
from benchmarks.features.memory import Footprint
from benchmarks.harness.latency import Latency, decode_rate
from benchmarks.harness.pagewarden_peer import NAME
from benchmarks.harness.table import spread, table

FASTEST = "the fastest peer"


@dataclass(frozen=True, slots=True)
class Report:
    model: str
    flags: str
    cpu: str
    threads: int
    notes: list[str]
    peers: dict[str, list[str]]  # the servers of each peer. The rest are pagewarden's.
    runs: Runs
    bytes_read: dict[str, dict[str, float]]  # for a token, by one-stream workload and server
    shortfalls: dict[str, float]  # nats, by server
    resident: dict[str, int]  # bytes, by server
    limits: Limits | None
    memory: Footprint | None = None

    @property
    def contenders(self) -> list[str]:
        theirs = {name for names in self.peers.values() for name in names}
        return [name for name in self.resident if name not in theirs]

    def rates(self, workload: str) -> dict[str, list[float]]:
        return {name: [run.rate for run in runs] for name, runs in self.runs[workload].items()}

    def latencies(self, workload: str) -> dict[str, Latency]:
        return {
            name: Latency.of([stream for run in runs for stream in run.streams])
            for name, runs in self.runs[workload].items()
        }

    def ratios(self, workload: str, contender: str) -> dict[str, float]:
        """Its median over the fastest peer's, each peer's best, and each other contender's."""
        medians = {name: median(rates) for name, rates in self.rates(workload).items()}
        best = {peer: max(medians[name] for name in names) for peer, names in self.peers.items()}
        others = {FASTEST: max(best.values()), **best} if best else {}
        others |= {name: medians[name] for name in self.contenders if name != contender}
        return {name: medians[contender] / rate for name, rate in others.items()}

    def gap_ratio(self, workload: str, contender: str) -> float | None:
        """Its p99 gap between tokens, over the lowest of llama-server's."""
        gaps = {name: each.between_p99 for name, each in self.latencies(workload).items()}
        theirs = [gap for name in self.peers.get(llama_peer.NAME, []) if (gap := gaps[name])]
        return ours / min(theirs) if theirs and (ours := gaps[contender]) else None

    def traffic(self, workload: str) -> dict[str, float]:
        """The bytes a second that each server reads for one stream."""
        return {
            name: size * median(decode_rate(run.streams[0]) for run in self.runs[workload][name])
            for name, size in self.bytes_read[workload].items()
        }

    def to_json(self) -> dict[str, Any]:
        figures = dataclasses.asdict(self)
        del figures["runs"]  # thousands of arrivals
        figures["rates"] = {workload: self.rates(workload) for workload in self.runs}
        for key, ratio in (("ratios", self.ratios), ("gap_ratios", self.gap_ratio)):
            figures[key] = {
                workload: {name: ratio(workload, name) for name in self.contenders}
                for workload in self.runs
            }
        figures["latencies"] = {
            workload: {
                name: dataclasses.asdict(each) for name, each in self.latencies(workload).items()
            }
            for workload in self.runs
        }
        if limits := self.limits:
            figures["bandwidth_shares"] = {
                each: {name: rate / limits.bandwidth for name, rate in self.traffic(each).items()}
                for each in self.bytes_read
            }
        return figures

    def to_markdown(self) -> str:
        return "\n\n".join(self._sections())

    def _sections(self) -> Iterator[str]:
        count = len(next(iter(self.runs.values()))[NAME])
        setup = [f"Model: {self.model}", f"CPU: {self.cpu}; threads: {self.threads}; runs: {count}"]
        yield "\n".join(f"- {line}" for line in [*setup, *self.notes])
        yield "Tokens a second: median (lowest-highest)."
        yield self._rate_table()
        if len(self.resident) > 1:
            yield "Ratios of medians, to a peer's best configuration."
            yield self._ratio_table()
        yield "Milliseconds to the first token, and between tokens."
        yield self._latency_table()
        if self.limits:
            yield (
                f"The machine reads {self.limits.bandwidth / 1e9:.1f} GB/s and computes "
                f"{self.limits.arithmetic / 1e9:.0f} GFLOP/s in float32."
            )
            if self.bytes_read:
                yield self._bandwidth_table(self.limits.bandwidth)
        yield "Memory after the last run, and how much less likely pagewarden finds greedy tokens."
        yield self._server_table()
        if self.memory:
            yield self.memory.to_markdown()

    def _rate_table(self) -> str:
        rows = [["Workload", *self.resident]]
        for workload in self.runs:
            rates = self.rates(workload)
            rows.append([workload, *(spread(rates[name], ".1f") for name in self.resident)])
        if {"batch", "sampled"} <= self.runs.keys():
            greedy, sampled = self.rates("batch"), self.rates("sampled")
            shares = (median(sampled[name]) / median(greedy[name]) for name in self.resident)
            rows.append(["sampled over batch", *map(_ratio, shares)])
        return table(rows)

    def _ratio_table(self) -> str:
        others = [FASTEST, *self.peers] if self.peers else []
        others += self.contenders if len(self.contenders) > 1 else []
        gaps = [f"p99 gap over {llama_peer.NAME}'s"] if llama_peer.NAME in self.peers else []
        rows = [["Server", "Workload", *(f"To {name}" for name in others), *gaps]]
        for name in self.contenders:
            for workload in self.runs:
                ratios = [*map(self.ratios(workload, name).get, others)]
                ratios += [self.gap_ratio(workload, name)] if gaps else []
                rows.append([name, workload, *map(_ratio, ratios)])
        return table(rows)

    def _latency_table(self) -> str:
        rows = [["Workload", "Server", "First, median", "p99", "Between, median", "p99"]]
        for workload in self.runs:
            for name, latency in self.latencies(workload).items():
                times = dataclasses.astuple(latency)
                cells = ["" if each is None else f"{1000 * each:.1f}" for each in times]
                rows.append([workload, name, *cells])
        return table(rows)

    def _bandwidth_table(self, bandwidth: float) -> str:
        rows = [["Workload", "Server", "MB a token", "GB/s", "Share of the bandwidth"]]
        for workload, sizes in self.bytes_read.items():
            for name, rate in self.traffic(workload).items():
                cells = [f"{sizes[name] / 1e6:.0f}", f"{rate / 1e9:.1f}", f"{rate / bandwidth:.0%}"]
                rows.append([workload, name, *cells])
        return table(rows)

    def _server_table(self) -> str:
        rows = [["Server", "Resident MiB", "Shortfall, nats"]]
        for name, size in self.resident.items():
            rows.append([name, f"{size / 2**20:.0f}", _ratio(self.shortfalls.get(name))])
        return table(rows)


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text() if cpuinfo.exists() else ""
    name = re.search(r"^model name\s*: (.+)", text, re.MULTILINE)
    return name[1] if name else platform.machine()


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"
