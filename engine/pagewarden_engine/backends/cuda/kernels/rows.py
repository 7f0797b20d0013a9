"""Fused operations on rows of activations. They compute in float32 and round when they store."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_TILE = 1024  # columns a program


def add_norm(residual: Tensor, update: Tensor | None, gain: Tensor, eps: float) -> Tensor:
    """Adds the update to the residual in place, and returns the sum's RMS norm."""
    tokens, width = residual.shape
    normed = torch.empty_like(residual)
    padded_width = triton.next_power_of_2(width)
    # Warps beyond the row's width would read copies of what another warp is overwriting.
    warps = min(max(padded_width // 256, 1), 16)
    _add_norm[(tokens,)](residual, update, gain, normed, eps, width, padded_width, num_warps=warps)
    return normed


def silu_gate(gate_up: Tensor) -> Tensor:
    """Returns silu(left half) * right half."""
    tokens, width = gate_up.shape[0], gate_up.shape[1] // 2
    gated = gate_up.new_empty((tokens, width))
    _silu_gate[(tokens, triton.cdiv(width, _GATE_TILE))](gate_up, gated, width, _GATE_TILE)
    return gated


@triton.jit
def _add_norm(
    residual: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    width: tl.constexpr,
    padded_width: tl.constexpr,
) -> None:
    columns = tl.arange(0, padded_width)
    inside = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns
    gains = tl.load(gain + columns, mask=inside, other=0.0).to(tl.float32)
    row = tl.load(residual + offsets, mask=inside, other=0.0).to(tl.float32)
    if update is not None:
        row += tl.load(update + offsets, mask=inside, other=0.0).to(tl.float32)
        tl.store(residual + offsets, row, mask=inside)
    inverse_rms = tl.rsqrt(tl.sum(row * row, 0) / width + eps)
    tl.store(normed + offsets, row * inverse_rms * gains, mask=inside)


@triton.jit
def _silu_gate(
    gate_up: tl.tensor, gated: tl.tensor, width: tl.constexpr, tile: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < width
    source = gate_up + token * (2 * width) + columns
    gate = tl.load(source, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(source + width, mask=inside, other=0.0).to(tl.float32)
    tl.store(gated + token * width + columns, gate * tl.sigmoid(gate) * up, mask=inside)
