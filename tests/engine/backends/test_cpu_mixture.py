"""The CPU kernels' mixture of experts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pagewarden_engine.backends.cpu.backend import CpuBackend, instruction_sets
from pagewarden_engine.backends.reference import ReferenceBackend
from pagewarden_engine.checkpoint.design import Experts
from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.model.backend import Expert, Router
from tests.engine.backends.test_cpu_matmul import FLOAT_SETS, matrix, noise
from tests.support.codings import random_weight
from tests.support.weights import as_weight

TYPES = [torch.bfloat16, torch.bfloat16, torch.float16, torch.float32]


def floats(*shape, seed=0):
    return noise(*shape, seed=seed).numpy()


def float_expert(index, inputs, width, biased=False):
    """Experts differ in type, and most gates differ from their ups."""
    shapes = (width, inputs), (width, inputs), (inputs, width)
    weights = [
        as_weight(matrix(*shape, TYPES[(index + i) % 4], 3 * index + i))
        for i, shape in enumerate(shapes)
    ]
    biases = tuple(floats(shape[0], seed=3 * index + i) for i, shape in enumerate(shapes))
    return Expert(*weights, biases if biased else None)


def assert_stable_bits(instruction_set, arguments, x, routed):
    """Returns the outputs, which must be the same for a row alone and among others."""
    single, threaded = (CpuBackend(n, instruction_set).mixture(*arguments) for n in (1, 3))
    whole = threaded(x, routed)
    for rows in (slice(0), slice(1), slice(-1, None), slice(3, 5), slice(2, 19), slice(None)):
        for mix in (single, threaded):
            assert mix(x[rows], routed[rows]).tobytes() == whole[rows].tobytes()
    return whole


@pytest.mark.parametrize("instruction_set", FLOAT_SETS)
@pytest.mark.parametrize(
    ("experts", "inputs", "activation"),
    [
        (Experts(1, 1, 1, renormalized=False), 1, "silu"),
        (Experts(5, 5, 33, renormalized=False, biased=True), 7, "clamped_silu"),
        (Experts(9, 2, 7, renormalized=False), 50, "gelu_tanh"),
        (Experts(512, 10, 5, renormalized=True, biased=True), 17, "silu"),
    ],
)
def test_matches_the_reference_with_the_same_bits_always(
    instruction_set, experts, inputs, activation
):
    count, biased = experts.count, experts.biased
    mlps = [float_expert(i, inputs, experts.intermediate_size, biased) for i in range(count)]
    extras = (floats(count, seed=1), floats(count, seed=2)) if biased else ()
    arguments = Router(floats(count, inputs) / inputs**0.5, *extras), mlps, experts, activation
    x, routed = noise(1030, inputs, seed=3), noise(1030, inputs, seed=4)  # too many to mix at once

    whole = assert_stable_bits(instruction_set, arguments, x.numpy(), routed.numpy())

    expected = ReferenceBackend().mixture(*arguments)(x, routed)
    np.testing.assert_allclose(whole, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_quantized_experts_give_what_their_products_do(instruction_set):
    kinds = [
        ("four with minimums", "four with minimums", "six"),
        ("four", "six", "a narrow table"),
        ("four out of order", "eight", "float8"),
    ]
    shapes = (40, 300), (40, 300), (300, 40)
    mlps = [
        Expert(
            *(random_weight(each[i], *shapes[i], seed=i) for i in range(3)),
            biases=tuple(floats(shapes[i][0], seed=i) for i in range(3)),
        )
        for each in kinds
    ]
    router, x = Router(floats(3, 300)), floats(500, 300, seed=1)
    arguments = router, mlps, Experts(3, 1, 40, renormalized=True), "silu"

    whole = assert_stable_bits(instruction_set, arguments, x, x)

    backend, picks = CpuBackend(1, instruction_set), (x @ router.weights.T).argmax(1)
    for index, mlp in enumerate(mlps):
        weights, own = (mlp.gate, mlp.up, mlp.down), x[picks == index]
        gate, up, down = map(backend.linear, ([each] for each in weights), mlp.biases)
        assert np.array_equal(whole[picks == index], down(backend.gate(gate(own), up(own), "silu")))


def test_routing_breaks_ties_by_id_and_survives_nan():
    gate, down = Weight(np.zeros((1, 4), np.float32)), Weight(np.zeros((4, 1), np.float32))
    identity, zero = np.eye(4, dtype=np.float32), np.zeros(1, np.float32)
    mlps = [Expert(gate, gate, down, (zero, zero, own)) for own in identity]  # each names itself
    mix = CpuBackend(1).mixture(Router(identity), mlps, Experts(4, 2, 1, False), "silu")
    logits = np.float32([[0, 1000, 0, 1000], [np.nan] * 4, [0, 0, 0, 0]])
    shares = [[0, 0.5, 0, 0.5], [np.nan] * 4, [0.25, 0.25, 0, 0]]
    np.testing.assert_equal(mix(np.zeros_like(logits), logits), shares)


def test_what_does_not_fit_is_refused():
    backend, router, experts = CpuBackend(1), Router(floats(2, 4)), Experts(2, 1, 3, False)
    mlps = [float_expert(index, 4, 3) for index in range(2)]
    for arguments, message in [
        ((router, mlps[:1], experts), "an output for each expert"),
        ((replace(router, scales=floats(3)), mlps, experts), "any scales"),
        ((router, mlps, replace(experts, per_token=3)), "at most all"),
        ((router, [mlps[0], float_expert(1, 4, 5)], experts), "one shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            backend.mixture(*arguments, "silu")
    with pytest.raises(ValueError, match="routed rows"):
        backend.mixture(router, mlps, experts, "silu")(floats(2, 4), floats(1, 4))
