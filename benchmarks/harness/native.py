"""Builds and runs the benchmarks' small C programs."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness.errors import BenchmarkError


def run_c(source: Path, flags: Sequence[object], arguments: Sequence[object]) -> bytes:
    """Returns what it prints."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder) / source.stem
        _output_of([*compiler, source, *flags, "-o", program])
        return _output_of([program, *arguments])


def _output_of(command: Sequence[object]) -> bytes:
    try:
        return subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout
    except OSError as error:
        cause = error.strerror
    except subprocess.CalledProcessError as error:
        cause = error.stderr.decode(errors="replace").partition("\n")[0]
        cause = cause or f"status {error.returncode}"
    raise BenchmarkError(f"{Path(str(command[0])).name}: {cause}")
