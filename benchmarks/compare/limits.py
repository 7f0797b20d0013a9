"""What this machine can do at best.

limits.c, compiled here for this processor, measures two things on the benchmark's threads, and
keeps the best of many tries: how fast 1 GiB can be read, and how fast registers can do float32
multiply-adds. The first bounds one stream. The second only describes the machine, since integer
and bfloat16 instructions outrun it.
"""

from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.native import run_c

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-pthread")


@dataclass(frozen=True, slots=True)
class Limits:
    bandwidth: float  # bytes a second
    arithmetic: float  # operations a second; a multiply-add is two


def measure_limits(threads: int) -> Limits:
    try:
        return Limits(*map(float, run_c(_SOURCE, _FLAGS, [threads]).split()))
    except BenchmarkError as error:
        raise BenchmarkError(
            f"Cannot measure the machine's limits: {error}. --no-limits leaves them out."
        ) from None
