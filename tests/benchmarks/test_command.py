import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import write_tiny_checkpoint


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192)
    return ["--model", folder, "--threads=1"]


@pytest.fixture
def benchmark(tmp_path):
    def run(module, *flags):
        output = tmp_path / "figures.json"
        command = [sys.executable, "-m", module, *flags, "--json", output]
        printed = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True)
        return printed, json.loads(output.read_text())

    return run


def test_a_run_on_a_real_server(benchmark, model):
    table, figures = benchmark(
        "benchmarks.compare", *model, "--workloads=shared,long", "--quantize=int8"
    )
    runs = {workload: len(rates["pagewarden"]) for workload, rates in figures["rates"].items()}
    assert runs == {"shared": 3, "long": 3}
    assert figures["shares"].keys() == figures["latencies"].keys() == runs.keys()
    assert figures["cpu"] in table
    if sys.platform == "linux":
        memory = figures["memory"]
        assert memory["pool"] == 2048 * 2 * 2 * 2 * 16 * 2  # layers, K and V, heads, size, bytes
        assert memory["peak"] >= memory["resident"] > memory["bare_torch"]
        assert figures["resident"]["pagewarden"] > memory["resident"]  # it has both processes


def test_accuracy_tells_int8_from_16_bits(benchmark, model):
    _, figures = benchmark("benchmarks.quality.accuracy", *model, "--tokens=100")
    plain, quantized = (figures["divergence"][name]["mean"] for name in ("16-bit", "int8"))
    assert figures["tokens"] == 100
    assert 0 < 10 * plain < quantized < 0.05


def test_interference_watches_the_stream_for_the_whole_prompt(benchmark, model):
    _, figures = benchmark("benchmarks.features.interference", *model, "--runs=2")
    assert [sum(run["gaps"]) >= run["beside"] for run in figures["runs"]] == [True, True]


def test_speculation_runs_every_task(benchmark, model):
    _, figures = benchmark("benchmarks.features.speculation", *model, "--runs=1")
    assert [len(pairs) for pairs in figures["tasks"].values()] == [1, 1, 1]
