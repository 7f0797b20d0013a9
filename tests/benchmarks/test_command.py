import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.quality import accuracy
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


def test_a_run_on_real_servers(benchmark, model):
    flags = ["--workloads=sampled,long", "--runs=1", "--no-limits", "--also=int8=--quantize int8"]
    table, figures = benchmark("benchmarks.compare", *model, *flags)
    assert figures["ratios"]["sampled"]["pagewarden"]["int8"] > 0
    assert figures["rates"].keys() == figures["latencies"].keys() == {"sampled", "long"}
    assert figures["bytes_read"]["long"]["int8"] < figures["bytes_read"]["long"]["pagewarden"]
    assert 0 <= figures["shortfalls"]["int8"] < 0.1
    assert figures["cpu"] in table
    if sys.platform == "linux":
        memory = figures["memory"]
        assert memory["pool"] == 2048 * 2 * 2 * 2 * 16 * 2  # layers, K and V, heads, size, bytes
        assert memory["worker"]["peak"] >= memory["worker"]["resident"] > memory["files"]


def test_accuracy_tells_the_weights_error_from_the_arithmetics(model, tmp_path):
    output = tmp_path / "figures.json"
    threads = torch.get_num_threads()
    flags = [*map(str, model), "--tokens=100", f"--json={output}"]
    accuracy.main(flags, standalone_mode=False)  # in this process, which has transformers already
    torch.set_num_threads(threads)
    rows = json.loads(output.read_text())["divergence"]
    plain, int8, int4 = (rows[name]["ours"]["mean"] for name in ("16-bit", "int8", "int4"))
    assert 0 < 10 * plain < int8 < int4 / 10
    assert rows["int4"]["from_same_weights"]["mean"] < int4 / 10
    assert rows["16-bit"]["int8_cache"]["mean"] > 10 * plain


def test_interference_watches_the_stream_for_the_whole_prompt(benchmark, model):
    _, figures = benchmark("benchmarks.features.interference", *model, "--runs=2")
    assert [sum(run["gaps"]) >= run["beside"] for run in figures["runs"]] == [True, True]


def test_speculation_runs_every_task(benchmark, model):
    _, figures = benchmark("benchmarks.features.speculation", *model, "--runs=1")
    assert [len(pairs) for pairs in figures["tasks"].values()] == [1, 1, 1]
