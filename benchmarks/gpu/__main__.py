"""Measures the engine on a GPU, beside transformers and the limit of the memory's bandwidth.

The real scheduler and worker run in one process, so the figures exclude gRPC and detokenizing,
which `python -m benchmarks.streams` measures. They include planning, which a server does in another
process while the GPU works.

The weights are random bfloat16 of a real shape, in a temporary folder. Each contender loads them in
a process of its own, and gets the same fresh random prompts. Sampling is greedy, and every step's
tokens reach the host. The device is synchronized before each reading of the clock. One run of each
workload is a warm-up.

- Decode: 4 or 128 streams are prefilled with --context tokens each. Once all have 4 tokens, 48
  steps are timed. The real contexts are therefore a little longer than --context.
- Prefill: one prompt of 4 times --context, timed to its first token.
- The limit: a step reads every weight but the embedding, and --context tokens of cache a stream, at
  the speed of a large copy on the device, counting bytes read and written. Prefill is bound by
  arithmetic instead, and has no such limit.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks.gpu.engine_contender import measure_engine
from benchmarks.gpu.hardware import probe, step_bytes
from benchmarks.gpu.isolation import run_apart
from benchmarks.gpu.transformers_contender import measure_transformers
from benchmarks.gpu.workloads import FEW_STREAMS, MANY_STREAMS, PREFILL_CONTEXTS, Figures
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.random_weights import SHAPES, write_random_checkpoint
from benchmarks.harness.signals import unwind_on_signals
from benchmarks.harness.table import spread, table
from pagewarden_engine.checkpoint.config import read_model_config

TARGET_SHAPE, TARGET_CONTEXT = "llama-3-8b", 512
_TARGETS = ["Target on an H100", "at most 7.0", "at least 9,000", ""]
_BACK_ENDS = {"cuda": {"triton": "triton", "flash-attn": "flash_attn"}, "cpu": {"auto": "torch"}}

_Measure = Callable[[Path, str, int, int], Figures]


def main() -> int:
    options = _parse_arguments()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no CUDA GPU. To try the benchmark: --device cpu --shape tiny")
    unwind_on_signals()
    with tempfile.TemporaryDirectory(prefix="pagewarden-") as folder:
        try:
            return _compare(Path(folder), **vars(options))
        except BenchmarkError as error:
            sys.exit(f"Setting up failed. {error}")
        except KeyboardInterrupt:
            return 130


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--device", choices=_BACK_ENDS, default="cuda")
    parser.add_argument("--shape", choices=SHAPES, default=TARGET_SHAPE)
    parser.add_argument("--context", type=int, default=TARGET_CONTEXT, help="tokens a stream")
    parser.add_argument("--runs", type=int, default=3, help="the median is reported")
    parser.add_argument("--timeout", type=int, default=240, help="seconds for each contender")
    options = parser.parse_args()
    for name, lowest, highest in (("context", 1, 1024), ("runs", 3, 100), ("timeout", 1, 86_400)):
        if not lowest <= getattr(options, name) <= highest:
            parser.error(f"--{name} must be from {lowest} to {highest}")
    return options


def _contenders(device: str) -> list[tuple[str, str, _Measure]]:
    """Each one's name, the package that it needs, and how to measure it."""
    ours: list[tuple[str, str, _Measure]] = [
        (f"pagewarden, {attention}", package, partial(measure_engine, attention))
        for attention, package in _BACK_ENDS[device].items()
    ]
    return [*ours, ("transformers", "transformers", measure_transformers)]


def _compare(folder: Path, device: str, shape: str, context: int, runs: int, timeout: int) -> int:
    """Prints the report. Returns 1 if a contender failed, which does not stop the others."""
    _progress("Measuring the bandwidth and writing the weights")
    device_name, bandwidth = run_apart(partial(probe, device), timeout)
    run_apart(partial(write_random_checkpoint, folder, shape, device), timeout)
    notes = [
        f"{shape} with random bfloat16 weights, on {device_name}, torch {torch.__version__}.",
        f"Measured bandwidth: {bandwidth / 1e9:,.0f} GB/s. Context: {context} tokens a stream.",
        "In process: these figures exclude gRPC.",
    ]
    rows = [
        [
            "Median (lowest-highest)",
            f"ms a token, {FEW_STREAMS} streams",
            f"Tokens a second, {MANY_STREAMS} streams",
            f"Tokens a second, prefill of {PREFILL_CONTEXTS * context}",
        ]
    ]
    status = 0
    for name, package, measure in _contenders(device):
        if not find_spec(package):
            notes.append(f"{name}: not run, because {package} is not installed.")
            continue
        _progress(f"Measuring {name}")
        try:
            figures = run_apart(partial(measure, folder, device, context, runs), timeout)
        except BenchmarkError as error:
            notes.append(f"{name}: FAILED. {error}")
            status = 1
            continue
        notes.append(f"{name}: {figures.description}")
        rows.append(
            [
                name,
                spread(figures.few_ms_a_token, ".2f"),
                spread(figures.many_tokens_a_second, ",.0f"),
                spread(figures.prefill_tokens_a_second, ",.0f"),
            ]
        )
        _progress(" | ".join(rows[-1]))

    model = read_model_config(folder)
    few, many = (step_bytes(model, n, context) / bandwidth for n in (FEW_STREAMS, MANY_STREAMS))
    rows.append(["Bandwidth limit", f"{1000 * few:.2f}", f"{MANY_STREAMS / many:,.0f}", ""])
    if (shape, context) == (TARGET_SHAPE, TARGET_CONTEXT):
        rows.append(_TARGETS)
    print(*(f"- {note}" for note in notes), "", table(rows), sep="\n")
    return status


def _progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


if __name__ == "__main__":
    sys.exit(main())
