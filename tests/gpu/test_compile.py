"""Every kernel compiles in bfloat16, once, and fits the shared memory of the GPUs that we name."""

import json
import os
import subprocess
import sys

import pytest

SHARED_KIB = {80: 163, 86: 99, 90: 227}  # the most for one program; sm89 is as sm86
ATTENTION = ["_decode", "_merge", "_prefill", "_rotate_and_store"]
# The norm has a variant with an update and one without, and the gate one for each activation.
KERNELS = {
    "rows": ["_add_norm"] * 2 + ["_gate"] * 4,
    "narrow-rows": ["_add_norm"] * 2 + ["_gate"],
    "recurrence": ["_convolve", "_gated_norm", "_recur"],
    "adapters": ["_lower", "_raise"],
}
EVERYWHERE = ["llama-3-8b", "rows", "recurrence", "adapters"]


@pytest.mark.parametrize(
    ("capability", "parts"),
    [
        (80, [*EVERYWHERE, "smollm2-135m", "widest-heads"]),
        (86, [*EVERYWHERE, "wide-heads", "widest-heads"]),
        (90, [*EVERYWHERE, "smollm2-135m", "narrow-rows", "wide-heads", "widest-heads"]),
    ],
)
def test_each_kernel_compiles_once_for_all_batches_and_fits(capability, parts):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-m", "tests.gpu.compile_kernels", str(capability), *parts]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr

    report = json.loads(result.stdout)
    for part in parts:
        assert sorted(kernel["name"] for kernel in report[part]) == KERNELS.get(part, ATTENTION)
        for kernel in report[part]:
            assert kernel["cubin_bytes"] > 0
            assert kernel["shared_bytes"] <= SHARED_KIB[capability] * 1024, (part, kernel)
            if kernel["name"] in ("_decode", "_prefill", "_lower", "_raise"):
                assert kernel["tensor_cores"], (part, kernel)
