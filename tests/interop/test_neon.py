"""The NEON kernels, cross-compiled and run under qemu-user, against torch."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional

from pagewarden_engine.backends.reference import ReferenceBackend
from pagewarden_engine.model.backend import AttentionSpec, Rotary, StepLayout
from pagewarden_engine.protocol.cache import CacheSpec
from tests.engine.backends.test_cpu_int8 import dequantized, int8
from tests.engine.backends.test_cpu_matmul import matrix, noise
from tests.support.programs import require
from tests.support.server import REPOSITORY

SOURCES = REPOSITORY / "engine/pagewarden_engine/backends/cpu/csrc"
WEIGHT_TYPES = [torch.bfloat16, torch.float16, torch.float32, torch.int8]  # as in WeightType
# (threads, rows at once). Between them they reach every register tile, and several bands.
BATCHINGS = [(1, 1), (2, 2), (1, 3), (3, 9), (1, 13), (2, 15), (2, 1000)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs an operation under every batching, and returns the bits that they must all give."""
    compiler, qemu = require("aarch64-linux-gnu-g++"), require("qemu-aarch64")
    folder = tmp_path_factory.mktemp("neon")
    command = [compiler, "-std=c++20", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off"]

    def kernels(name, level):
        names = [f'-DSIMD_HEADER="simd_{name}.h"', f"-DKERNELS={name}_kernels"]
        return [level, *names, "-c", SOURCES / "kernels/kernels.cpp", "-o", f"{name}.o"]

    # Only the kernels under test are optimized, and the rest is one unit, to build quickly.
    rest = [f"-include{path}" for path in SOURCES.glob("*.cpp") if path.name != "module.cpp"]
    driver = Path(__file__).with_name("neon_driver.cpp")
    builds = [
        subprocess.Popen([*command, *arguments], cwd=folder)
        for arguments in (
            kernels("neon", "-O3"),
            kernels("portable", "-O0"),
            ["-DHAS_NEON_KERNELS", f"-I{SOURCES}", *rest, "-c", driver, "-o", "driver.o"],
        )
    ]
    assert [build.wait() for build in builds] == [0, 0, 0]
    subprocess.check_call([compiler, "-static", "-pthread", *folder.glob("*.o")], cwd=folder)

    def run(operation, sizes, arrays, x):
        data = b"".join(
            torch.as_tensor(each).view(torch.uint8).numpy().tobytes() for each in [*arrays, x]
        )
        results = set()
        for threads, chunk in BATCHINGS:
            arguments = map(str, [operation, threads, len(x), chunk, *sizes])
            done = subprocess.run(
                [qemu, folder / "a.out", *arguments], input=data, capture_output=True, timeout=120
            )
            assert (done.returncode, done.stderr) == (0, b"neon")
            results.add(done.stdout)
        assert len(results) == 1, "the bits depend on the batch or the threads"
        return np.frombuffer(results.pop(), np.float32).reshape(len(x), -1)

    return run


def stored(dtype, seed):
    """The arrays that hold a matrix, and the weights that they stand for."""
    if dtype == torch.int8:
        weight = matrix(21, 211, torch.float32, seed)
        return [int8(weight).values.copy(), int8(weight).scales.view(np.int16)], dequantized(
            weight
        ).double()
    weight = matrix(21, 211, dtype, seed)
    return [weight], weight.double()


@pytest.mark.parametrize("dtype", WEIGHT_TYPES, ids=str)
def test_products(run, dtype):
    (first, weight), (second, up) = stored(dtype, 1), stored(dtype, 2)
    x, bias, sizes = noise(150, 211), noise(21), [WEIGHT_TYPES.index(dtype), *weight.shape]
    product = x.double() @ weight.T
    np.testing.assert_allclose(run("linear", sizes, [*first, bias], x), product + bias, atol=1e-5)
    gated = functional.silu(product) * (x.double() @ up.T)
    np.testing.assert_allclose(run("silu", sizes, first + second, x), gated, atol=2e-5)
    if dtype == torch.bfloat16:
        gated = functional.gelu(product, approximate="tanh") * (x.double() @ up.T)
        np.testing.assert_allclose(run("gelu", sizes, first + second, x), gated, atol=2e-5)


def test_norm(run):
    gain, x = noise(37), noise(20, 37, seed=1)
    expected = functional.rms_norm(x, [37], gain, 1e-5)
    np.testing.assert_allclose(run("norm", [37], [gain], x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "window"), [(3, 1, 32, 16, 140), (2, 2, 6, 5, 9)]
)
def test_attention(run, heads, kv_heads, head_dim, page_size, window):
    tokens = 140  # into a second key tile
    pages = np.random.default_rng(0).permutation(-(-tokens // page_size)).astype(np.int32)
    angles, qkv = noise(tokens, head_dim // 2), noise(tokens, (heads + 2 * kv_heads) * head_dim)
    rotary = Rotary(angles.cos().numpy(), angles.sin().numpy())
    reference = ReferenceBackend()
    reference.allocate_pool(CacheSpec(page_size, 1, kv_heads, head_dim), len(pages))
    layout = StepLayout(*map(np.int32, ([0] * tokens, [0], [tokens], [pages], [])))
    attend = reference.attention(AttentionSpec(0, heads, kv_heads, head_dim, 0.25, rotary, window))

    sizes = [heads, kv_heads, head_dim, page_size, window]
    actual = run("attention", sizes, [pages, rotary.cos, rotary.sin], qkv)

    np.testing.assert_allclose(actual, attend(qkv, reference.prepare(layout)), atol=2e-3)
