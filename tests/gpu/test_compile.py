"""Every kernel compiles in bfloat16, once, and fits the shared memory of the GPUs that we name."""

import json
import os
import subprocess
import sys

import pytest

SHARED_KIB = {80: 163, 86: 99, 90: 227}  # the most for one program; sm89 is as sm86
# The norm has a variant with an update and one without.
KERNELS = [
    "_add_norm",
    "_add_norm",
    "_decode",
    "_merge",
    "_prefill",
    "_rotate_and_store",
    "_silu_gate",
]


@pytest.mark.parametrize(
    ("capability", "models"),
    [
        (80, ["llama-3-8b", "smollm2-135m"]),
        (86, ["llama-3-8b", "widest-heads"]),
        (90, ["llama-3-8b", "smollm2-135m", "widest-heads"]),
    ],
)
def test_each_kernel_compiles_once_for_all_batches_and_fits(capability, models):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", str(capability), *models]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

    report = json.loads(result.stdout)
    for model in models:
        assert sorted(kernel["name"] for kernel in report[model]) == KERNELS
        for kernel in report[model]:
            assert kernel["cubin_bytes"] > 0
            assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024, (model, kernel)
            if kernel["name"] in ("_decode", "_prefill"):
                assert kernel["tensor_cores"], (model, kernel)
