"""What this machine can do at best, and the rate that this allows on each workload.

limits.c, compiled here for this processor, measures two things on the benchmark's threads, and
keeps the best of many tries: how fast 1 GiB can be read, and how fast registers can do float32
multiply-adds. A workload takes at least the longer of its reading and its arithmetic. It must read
the weights once for each token of a stream, and the keys and values that decoding attends to. It
must do two operations for each weight and token, and causal attention, with a common prefix
computed once.

A share above 100% is possible: a large cache may keep part of a small model, integer instructions
may outrun float32, and the machine's speed drifts.
"""

import os
import shlex
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.workloads import Workload

_SOURCE = Path(__file__).with_suffix(".c")
_FLAGS = ("-O3", "-march=native", "-ffp-contract=fast", "-pthread")


@dataclass(frozen=True, slots=True)
class Limits:
    bandwidth: float  # bytes a second
    arithmetic: float  # operations a second; a multiply-add is two


@dataclass(frozen=True, slots=True)
class Ceiling:
    rate: float  # counted tokens a second
    set_by: str


def measure_limits(threads: int) -> Limits:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / "limits"
        _output_of([*compiler, *_FLAGS, str(_SOURCE), "-o", str(program)])
        return Limits(*map(float, _output_of([str(program), str(threads)]).split()))


def ceiling(limits: Limits, model: Checkpoint, workload: Workload, weight_bytes: int) -> Ceiling:
    hidden, queries = model.config["hidden_size"], model.heads * model.head_size
    projections = 2 * queries + 2 * model.kv_heads * model.head_size
    body = model.layers * hidden * (projections + 3 * model.config["intermediate_size"])
    head = hidden * model.config["vocab_size"]

    # The positions that are computed. Each attends to itself and to all before it.
    streams, prompt_end = workload.streams, workload.prefix + workload.prompt
    decoded = range(prompt_end, workload.stream_length - 1)
    if workload.decode_only:
        common, own, steps = range(0), decoded, len(decoded)
        counted = streams * steps
    else:
        common, own = range(workload.prefix), range(workload.prefix, decoded.stop)
        steps, counted = workload.output, workload.counted_tokens

    tokens = len(common) + streams * len(own)
    attended = sum(common) + streams * sum(own) + tokens
    multiply_adds = tokens * body + streams * steps * head + attended * model.layers * 2 * queries
    cache_reads = sum(workload.prefix + streams * (each + 1 - workload.prefix) for each in decoded)
    bytes_read = steps * (body + head) * weight_bytes + cache_reads * model.cache_bytes_per_token
    seconds, set_by = max(
        (bytes_read / limits.bandwidth, "bandwidth"),
        (2 * multiply_adds / limits.arithmetic, "arithmetic"),
    )
    return Ceiling(counted / seconds, set_by)


def _output_of(command: list[str]) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except OSError as error:
        cause = error.strerror
    except subprocess.CalledProcessError as error:
        cause = error.stderr.partition("\n")[0] or f"status {error.returncode}"
    raise BenchmarkError(
        f"Cannot measure the machine's limits: {command[0]}: {cause}. --no-limits leaves them out."
    )
