"""The C++ kernels. Arrays are C-contiguous; a wrong type, shape or index raises."""

from collections.abc import Callable
from typing import NewType, TypeAlias

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Integers: TypeAlias = NDArray[np.int32]
_Weights: TypeAlias = _Floats | NDArray[np.int16]  # 16-bit floats travel as their bits

# Opaque handles. These names exist only for the type checker.
Device = NewType("Device", object)
Matrix = NewType("Matrix", object)
Pool = NewType("Pool", object)
Recording = NewType("Recording", object)
Spans = NewType("Spans", object)

def instruction_sets() -> tuple[str, ...]:
    """Those that this machine runs, best first."""

def create_device(threads: int, instruction_set: str, /) -> Device: ...
def pack(
    device: Device, dtype: str, weight: _Weights, up: _Weights | None, bias: _Floats | None, /
) -> Matrix:
    """Copies a matrix. With `up`, its product is silu(rows @ weight.T) * (rows @ up.T)."""

def pack_int8(
    device: Device,
    weight: NDArray[np.int8],
    scales: NDArray[np.int16],
    up: NDArray[np.int8] | None,
    up_scales: NDArray[np.int16] | None,
    bias: _Floats | None,
    /,
) -> Matrix:
    """As `pack`. Each 32 inputs of an output share a scale, given as the bits of a bfloat16."""

def multiply(matrix: Matrix, rows: _Floats, out: _Floats, gelu: bool = False, /) -> None:
    """With `gelu`, a gated matrix applies GELU's tanh form in place of SiLU."""

def embed(matrix: Matrix, scale: float, tokens: _Integers, out: _Floats, /) -> None:
    """Sets out to weight[tokens] * scale."""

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

def route(
    device: Device, logits: _Floats, renormalized: bool, picks: _Integers, shares: _Floats, /
) -> None:
    """Sets picks, [rows, experts a row], to the likeliest experts, and shares to their softmax."""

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
    layers: int, pages: int, page_size: int, kv_heads: int, head_dim: int, /
) -> Pool: ...
def check_spans(
    pool: Pool, starts: _Integers, lengths: _Integers, page_tables: _Integers, /
) -> Spans:
    """Copies a step's spans, so that they stay as they were checked."""

def attend(
    device: Device,
    layer: int,
    heads: int,
    kv_heads: int,
    head_dim: int,
    window: int,
    scale: float,
    cos: _Floats,
    sin: _Floats,
    spans: Spans,
    qkv: _Floats,
    out: _Floats,
    /,
) -> None: ...
def record(device: Device, function: Callable[[], object], /) -> Recording:
    """Calls the function, and keeps the operations that it runs, with their arrays."""

def replay(recording: Recording, spans: Spans, /) -> None:
    """Runs the operations again on what those arrays now hold, attending over these spans."""
