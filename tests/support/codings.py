"""Random weights in every kind of coding, and what their products should be."""

import numpy as np

from pagewarden_engine.checkpoint.weight import (
    BLOCK,
    CROWDED_LEVELS,
    FLOAT8,
    FLOAT_TYPES,
    Coding,
    Weight,
)

# Each coding, the type of its scales, and its other buffers.
KINDS = {
    coding.name: (coding, FLOAT_TYPES[scale_type], buffers.split())
    for coding, scale_type, buffers in [
        (Coding("two", 2, block=16, group=256), "float16", "steps min_scales min_steps"),
        (Coding("three", 3, zero=4, block=16, group=256), "float16", "steps"),
        (Coding("four", 4, zero=8), "float16", ""),
        (Coding("four with minimums", 4, group=256), "float16", "steps min_scales min_steps"),
        (Coding("four out of order", 4, group=96), "bfloat16", "min_steps order"),
        (Coding("a wide table", 4, table=CROWDED_LEVELS, group=256), "float16", "steps"),
        (Coding("a narrow table", 4, table=tuple(range(12, -20, -2))), "bfloat16", ""),
        (Coding("five", 5), "float16", "min_scales"),
        (Coding("six", 6, zero=32, block=16, group=256), "float16", "steps"),
        (Coding("eight", 8, zero=128), "bfloat16", ""),
        (Coding("eight with zeros", 8, zero=128, block=16, group=16), "float32", "min_steps"),
        (Coding("float8", 8, group=128), "float32", ""),
    ]
}


def random_weight(kind, outputs, inputs, seed=1):
    """Its factors differ widely, so that a wrong one shows."""
    coding, scale_type, wanted = KINDS[kind]
    random = np.random.default_rng(seed)
    values = random.integers(2**coding.bits, size=(outputs, inputs), dtype=np.uint8)
    if kind == "float8":
        values = np.where(values % 128 == 127, 0, values).view(FLOAT8)  # those are NaN

    def scales():
        shape = outputs, -(-inputs // coding.group)
        return (random.normal(size=shape) * np.exp(random.normal(size=shape)) / 99).astype(
            scale_type
        )

    def steps():
        return random.integers(-128, 128, (outputs, -(-inputs // coding.block)), np.int8)

    others = {"steps": steps(), "min_scales": scales(), "min_steps": steps()}
    others["order"] = np.random.default_rng(0).permutation(inputs).astype(np.int32)
    return Weight(values, coding, scales(), **{name: others[name] for name in wanted})


def product(x, weight):
    """In float64, of the rows as the integer kernels round them."""
    if weight.values.dtype == np.uint8:
        order = np.arange(x.shape[1]) if weight.order is None else weight.order
        blocks = np.pad(x[:, order], ((0, 0), (0, -len(order) % BLOCK))).reshape(len(x), -1, BLOCK)
        peaks = np.abs(blocks).max(2, keepdims=True)
        rounded = np.rint(blocks * (127 / peaks)) * (peaks / 127).astype(np.float64)
        x = rounded.reshape(len(x), -1)[:, order.argsort()]
    return x @ weight.floats().astype(np.float64).T


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=3e-6 * np.abs(expected).max())
