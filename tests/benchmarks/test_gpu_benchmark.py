import json
import os
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest

from benchmarks.gpu.hardware import step_bytes
from benchmarks.gpu.isolation import run_apart
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.random_weights import SHAPES
from pagewarden_engine.checkpoint.config import read_model_config


def run_benchmark(*flags, **variables):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", *flags],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )


def test_a_tiny_run_needs_none_of_the_servers_packages_and_leaves_no_weights(tmp_path):
    for package in ("structlog", "grpc"):
        (tmp_path / f"{package}.py").write_text("raise ImportError")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    flags = ["--device=cpu", "--shape=tiny", "--context=8"]
    done = run_benchmark(*flags, TMPDIR=str(tmp_path), PYTHONPATH=path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "exclude gRPC" in done.stdout
    names = re.findall(r"^\| (\w.*?) +\| \d", done.stdout, re.MULTILINE)
    assert names == ["pagewarden, auto", "transformers", "Bandwidth limit"]
    assert not list(tmp_path.glob("pagewarden-*"))


def test_no_gpu_is_one_line():
    done = run_benchmark(CUDA_VISIBLE_DEVICES="")
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert "no CUDA GPU" in line


def test_the_limit_counts_llama_3s_weights_and_cache(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(SHAPES["llama-3-8b"] | {"model_type": "llama"})
    )
    weights = 2 * (8_030_261_248 - 128_256 * 4096)  # the published count, less the embedding
    assert step_bytes(read_model_config(tmp_path), 4, 512) == weights + 4 * 512 * 128 * 1024


@pytest.mark.parametrize(
    ("work", "timeout", "complaint"),
    [(partial(os._exit, 3), 60, "status 3"), (partial(time.sleep, 600), 0.1, "did not finish")],
)
def test_a_contender_that_dies_or_hangs_is_reported(work, timeout, complaint):
    with pytest.raises(BenchmarkError, match=complaint):
        run_apart(work, timeout)
