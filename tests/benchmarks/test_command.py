import json
import subprocess
import sys
from pathlib import Path

from tests.support.checkpoints import write_tiny_checkpoint


def test_a_run_on_a_real_server(tmp_path):
    model = write_tiny_checkpoint(tmp_path / "tiny", max_position_embeddings=4096)
    output = tmp_path / "figures.json"
    flags = ["--model", model, "--threads=1", "--workloads=single,shared", "--json", output]
    table = subprocess.check_output(
        [sys.executable, "-m", "benchmarks", *flags], cwd=Path(__file__).parents[2], text=True
    )
    figures = json.loads(output.read_text())
    runs = {workload: len(rates["pagewarden"]) for workload, rates in figures["rates"].items()}
    assert runs == {"single": 3, "shared": 3}
    assert figures["cpu"] in table
    if sys.platform == "linux":
        memory = figures["memory"]
        assert memory["pool"] == 2048 * 2 * 2 * 2 * 16 * 2  # layers, K and V, heads, size, bytes
        assert memory["peak"] >= memory["resident"] > memory["bare_torch"]
