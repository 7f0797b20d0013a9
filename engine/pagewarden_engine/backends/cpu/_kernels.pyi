"""The C++ kernels. Arrays are C-contiguous; a wrong type, shape or index raises."""

from collections.abc import Callable
from typing import NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Integers: TypeAlias = NDArray[np.int32]
_Buffers: TypeAlias = tuple[NDArray[np.uint8] | None, ...]  # a Weight's, as bytes

# Opaque handles. These names exist only for the type checker.
Device = NewType("Device", object)
Matrix = NewType("Matrix", object)
Mixture = NewType("Mixture", object)
Pool = NewType("Pool", object)
Recording = NewType("Recording", object)
Step = NewType("Step", object)
Updates = NewType("Updates", object)

# These too: an expert's gate, its up unless the gate holds that, and its down
Expert: TypeAlias = tuple[Matrix, Matrix | None, Matrix]
Factor: TypeAlias = tuple[str, NDArray[np.uint8], int]  # its type, its strips and its outputs

def instruction_sets() -> tuple[str, ...]:
    """Those that this machine runs, best first."""

def create_device(threads: int, instruction_set: str, bfloat16_rows: bool = False, /) -> Device: ...
def create_matrix(
    device: Device,
    layout: tuple[str, str, int, int, bytes, int, int],
    order: _Integers | None,
    sample: _Buffers,
    outputs: int,
    gated: bool,
    bias: _Floats | None,
    /,
) -> Matrix:
    """Zeros like the sample. Gated, its product is activation(rows @ gate.T) * (rows @ up.T).

    The layout is the values' type, the scales' type, bits, zero, table, block and group. A level is
    its code, or the table's entry for it, less the zero. A gated matrix's bias is the gate's, and
    then the up's.
    """

def fill(matrix: Matrix, weights: _Buffers, first_output: int, is_up: bool, /) -> None: ...
def round_weights(
    device: Device,
    weights: _Floats,
    levels: _Floats | None,
    codes: NDArray[np.uint8],
    scales: _Floats,
    /,
) -> None:
    """Rounds each 32 inputs to a bfloat16 scale times one of 16 levels, or of -127 to 127."""

def multiply(
    matrix: Matrix, rows: _Floats, out: _Floats, column: int = 0, activation: str = "", /
) -> None:
    """Writes from that column on. With an activation and no up, it gates what is there."""

def embed(matrix: Matrix, scale: float, tokens: _Integers, out: _Floats, /) -> None:
    """Sets out to weight[tokens] * scale."""

def create_mixture(
    router: Matrix,
    scales: _Floats | None,
    experts: list[Expert],
    per_token: int,
    renormalized: bool,
    activation: str,
    /,
) -> Mixture: ...
def mix(mixture: Mixture, rows: _Floats, routed: _Floats, out: _Floats, /) -> None: ...
def create_updates(device: Device, updates: list[tuple[int, int, Factor, Factor]], /) -> Updates:
    """Each is an adapter, a first column, down and up."""

def adapt(
    updates: Updates, on_wanted: bool, step: Step, rows: _Floats, product: _Floats, /
) -> None:
    """Adds each row's adapter's updates to the product."""

def add_norm(
    device: Device,
    weight: _Floats,
    eps: float,
    residual: _Floats,
    update: _Floats | None,
    out: _Floats,
    /,
) -> None: ...
def norm_heads(device: Device, gains: _Floats, eps: float, qkv: _Floats, /) -> None:
    """Replaces each leading head of a row with its RMS norm. The gains are [heads, head_dim]."""

def add(device: Device, rows: _Floats, update: _Floats, scale: float, /) -> None: ...
def gate(device: Device, gates: _Floats, values: _Floats, activation: str, /) -> None: ...
def soft_cap(device: Device, cap: float, rows: _Floats, /) -> None: ...
def copy_columns(device: Device, rows: _Floats, first: int, out: _Floats, /) -> None: ...
def draw(
    device: Device,
    scores: _Floats,
    rows: _Integers,
    ceilings: _Floats,
    settings: NDArray[np.float64],
    tokens: _Integers,
    checks: _Floats,
    /,
) -> None:
    """Draws a token from each of the rows, among the ids whose ceiling is not -inf.

    A row of settings is temperature, top_k, top_p, min_p and two uniform numbers. A row of checks
    becomes the sum of all the scores, and the highest that may be drawn.
    """

def summarize(
    device: Device,
    logits: _Floats,
    rows: _Integers,
    ceilings: _Floats,
    normalizers: _Floats,
    likeliest: _Integers,
    /,
) -> None:
    """Sets each row's two normalizers, which its log_softmax subtracts, and its likeliest ids.

    Those are in order, and padded with -1.
    """

def create_pool(
    pages: int,
    page_size: int,
    page_bytes: int,
    int8: bool,
    tables: int,
    keys: list[tuple[int, int, int, int, int]],
    state_pages: int,
    tile_bytes: int,
    first_tiles: list[tuple[int, int]],
    /,
) -> Pool:
    """Keys are a layer, its table, its offset, kv_heads and head_dim. Tiles follow a layer too."""

def check_step(
    pool: Pool,
    starts: _Integers,
    lengths: _Integers,
    page_tables: _Integers,
    logit_rows: _Integers,
    states: _Integers | None,
    adapters: _Integers | None,
    /,
) -> Step:
    """Copies a layout, so that it stays as it was checked. Leading axes are merged into one."""

def attend(
    device: Device,
    layer: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int,
    scale: float,
    score_cap: float,
    stores: bool,
    cos: _Floats,
    sin: _Floats,
    query_scales: _Floats | None,
    sinks: _Floats | None,
    step: Step,
    qkv: _Floats,
    out: _Floats,
    /,
) -> None:
    """A cap of 0 is none."""

def recur(
    device: Device,
    layer: int,
    rule: tuple[int, ...],
    convolution: _Floats,
    rates: _Floats,
    step_biases: _Floats,
    gain: _Floats,
    eps: float,
    step: Step,
    rows: _Floats,
    out: _Floats,
    /,
) -> None:
    """The rule is a DeltaRule's fields, and the convolution is [taps, channels]."""

def record(device: Device, function: Callable[[], object], /) -> Recording:
    """Calls the function, and keeps the operations that it runs, with their arrays."""

def replay(recording: Recording, step: Step, /) -> None:
    """Runs the operations again on what those arrays now hold, but for this step."""
