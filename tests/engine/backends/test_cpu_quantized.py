"""Quantized weights on the CPU kernels, and the rounding of `--quantize`."""

import itertools
from dataclasses import replace

import gguf
import numpy as np
import psutil
import pytest

from pagewarden_engine.backends.cpu.backend import CpuBackend, instruction_sets
from pagewarden_engine.backends.cpu.quantization import quantize
from pagewarden_engine.checkpoint.weight import BLOCK, FLOAT_TYPES, Coding, Weight
from tests.engine.backends.test_cpu_matmul import ROW_COUNTS, one_span
from tests.support.codings import KINDS, assert_close, product, random_weight

each_instruction_set = pytest.mark.parametrize("instruction_set", instruction_sets())
each_kind = pytest.mark.parametrize("kind", KINDS)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


@each_kind
@each_instruction_set
def test_products_are_those_of_rounded_rows(instruction_set, kind):
    backend = CpuBackend(2, instruction_set)
    for inputs, outputs in itertools.product([1, 37, 256, 592], [1, 32, 71]):
        weight, up = (random_weight(kind, outputs, inputs, seed) for seed in (1, 2))
        x, bias = noise(19, inputs), noise(outputs)
        assert_close(backend.linear([weight], bias)(x), product(x, weight) + bias)
        gated = silu(product(x, weight)) * product(x, up)
        np.testing.assert_allclose(
            backend.gated_linear(weight, up)(x), gated, atol=3e-5 * np.abs(gated).max() + 1e-9
        )


@each_kind
@each_instruction_set
def test_a_rows_bits_ignore_its_batch_and_the_thread_count(instruction_set, kind):
    weight, x = random_weight(kind, 75, 600), noise(max(ROW_COUNTS) + 3, 600)
    single, *others = (CpuBackend(n, instruction_set).linear([weight], None) for n in (1, 3))
    alone = np.concatenate([single(row[None]) for row in x])
    for linear, rows in itertools.product([single, *others], [*ROW_COUNTS, 16, 17, 32]):
        assert linear(x[3 : 3 + rows]).tobytes() == alone[3 : 3 + rows].tobytes()


@each_kind
@each_instruction_set
def test_the_largest_codes_and_levels_saturate_nothing(instruction_set, kind):
    weight, x = random_weight(kind, 2, 256), np.float32([[1] * 256, [-1] * 256])
    if kind != "float8":
        weight.values[:] = [[0], [2**weight.coding.bits - 1]]
    assert_close(CpuBackend(1, instruction_set).linear([weight], None)(x), product(x, weight))


@each_kind
@each_instruction_set
def test_an_embedding_is_read_exactly_from_the_packed_head(instruction_set, kind):
    backend, weight = CpuBackend(2, instruction_set), random_weight(kind, 77, 300)
    embed, _ = backend.vocabulary(weight, None)
    assert np.array_equal(embed(one_span(backend, range(77), [])), weight.floats())


@each_instruction_set
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 17, 69])
def test_a_broken_row_stays_broken_and_in_its_row(instruction_set, poison, place):
    linear = CpuBackend(1, instruction_set).linear([random_weight("four", 9, 70)], None)
    x = noise(3, 70) * np.float32([[0], [1], [1e-40]])
    x[1, place] = poison
    assert np.isfinite(linear(x)).tolist() == [[True] * 9, [False] * 9, [True] * 9]


def test_parts_and_gates_may_differ_in_coding():
    backend, x = CpuBackend(2), noise(5, 256)
    kinds = ["four", "four", "six", "four out of order"]
    parts = [random_weight(kind, 20, 256, seed) for seed, kind in enumerate(kinds)]
    parts.append(replace(parts[-1], order=parts[-1].order[::-1]))
    products = [product(x, part) for part in parts]
    assert_close(backend.linear(parts, None)(x), np.concatenate(products, axis=1))
    assert_close(backend.gated_linear(*parts[1:3])(x), silu(products[1]) * products[2])


@each_kind
def test_a_weight_slices_by_rows_and_columns(kind):
    weight = random_weight(kind, 9, 1000)
    assert np.array_equal(weight.rows(slice(4, 9)).floats(), weight.floats()[4:])
    if weight.order is None:
        assert np.array_equal(weight.columns(768, 990).floats(), weight.floats()[:, 768:990])
    with pytest.raises(ValueError, match="cannot be split"):
        weight.columns(5, 100)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scales": None}, "need scales"),
        ({"scales": np.ones((3, 1), np.float16)}, "a scale for each group"),
        ({"steps": np.ones((2, 2), np.int8)}, "steps for each block"),
        ({"order": np.arange(1, 34, dtype=np.int32)}, "absent input"),
        ({"order": np.arange(3, dtype=np.int32)}, "names each input"),
        ({"coding": Coding("odd", 7)}, "bits"),
        ({"coding": Coding("odd", 4, group=48)}, "whole blocks"),
    ],
)
def test_buffers_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        CpuBackend(1).linear([replace(random_weight("four", 3, 33), **changes)], None)


def test_packed_codes_take_only_their_bits():
    weight = random_weight("three", 2**14, 2**12)
    resident = psutil.Process().memory_info().rss
    _operations = CpuBackend(1).vocabulary(weight, None)
    assert psutil.Process().memory_info().rss - resident < weight.values.size * 4.5 / 8


def rounded(values, name, instruction_set="auto"):
    return quantize(CpuBackend(2, instruction_set).device, Weight(values), name).floats()


@each_instruction_set
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("size", [1e-20, 1, 1e30])
def test_int8_moves_a_weight_by_half_a_step_at_most(instruction_set, dtype, size):
    weight = noise(300, 3 * BLOCK) * np.exp(2 * noise(300, 3 * BLOCK, seed=1)) * size
    weight = weight.astype(FLOAT_TYPES[dtype])
    exact = weight.astype(np.float32).reshape(-1, BLOCK)
    errors = np.abs(rounded(weight, "int8", instruction_set).reshape(-1, BLOCK) - exact).max(1)
    assert (errors <= 0.503 * np.abs(exact).max(1) / 127).all()


@each_instruction_set
@pytest.mark.parametrize("tails", [3, 1000])
def test_int4_is_closer_than_q4_0(instruction_set, tails):
    weight = np.random.default_rng(0).standard_t(tails, (200, 256)).astype(np.float32) / 50
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(weight, q4_0), q4_0) - weight
    assert (
        np.square(rounded(weight, "int4", instruction_set) - weight).sum()
        < 0.9 * np.square(theirs).sum()
    )


@pytest.mark.parametrize("name", ["int8", "int4"])
def test_zeros_stay_zero_and_broken_weights_stay_broken(name):
    with np.errstate(invalid="ignore"):
        found = rounded(np.float32([[0, 0], [1, np.nan], [1, -np.inf]]), name)
    assert np.abs(found[0]).max() < 1e-28
    assert not np.isfinite(found[1:]).any()
