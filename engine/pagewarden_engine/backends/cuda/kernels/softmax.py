"""FlashAttention's inner loop over a paged pool, which prefill and decode share."""

import math

import triton
import triton.language as tl

LOG2_E = math.log2(math.e)  # scores are scaled by this, since the hardware's exponential is base 2
_LOG2_E = tl.constexpr(LOG2_E)  # as a kernel may read it
SMALLEST_DOT = 16  # each side of a tl.dot is at least this long
# Triton divides its pipeline between the load of page ids and the loads that depend on it. With
# fewer stages than this, the next tile of keys is not fetched while the present one is in use.
STAGES = 5


def pad_for_dot(length: int) -> int:
    return max(SMALLEST_DOT, 1 << (length - 1).bit_length())


@triton.jit
def empty_state(
    rows: tl.constexpr, padded_dim: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each query: the weighted sum of values, the highest score, and the sum of weights."""
    # The peak is finite, so that a tile with no visible key gives weights of 0 and not NaN.
    peak = tl.full([rows], -1e30, tl.float32)
    return tl.zeros([rows, padded_dim], tl.float32), peak, tl.zeros([rows], tl.float32)


@triton.jit
def sink_weights(sinks: tl.tensor, peak: tl.tensor) -> tl.tensor:
    """What the sinks at these addresses add to the sums of weights."""
    return tl.exp2(tl.load(sinks) * _LOG2_E - peak)


@triton.jit
def attend_range(
    weighted: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    queries: tl.tensor,  # [rows, padded_dim]
    query_positions: tl.tensor,  # [rows]
    key_head: tl.tensor,  # points to this KV head in the first slot of the pool's first page
    value_head: tl.tensor,
    page_table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    scale: tl.tensor,
    kv_heads: tl.constexpr,
    head_dim: tl.constexpr,
    padded_dim: tl.constexpr,
    page_size: tl.constexpr,
    page_stride: tl.constexpr,
    window: tl.constexpr,  # 0 for none
    cap: tl.constexpr,  # likewise, and times LOG2_E as the scale is
    key_tile: tl.constexpr,
    masked: tl.constexpr,  # False promises whole tiles, of keys that every query sees
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds the keys at positions start up to end into the state. It reads no other slot."""
    dims = tl.arange(0, padded_dim)[None, :]
    for first in range(start, end, key_tile):
        positions = first + tl.arange(0, key_tile)
        if masked:
            present = positions < end
            pages = tl.load(page_table + positions // page_size, mask=present, other=0)
            readable = present[:, None] & (dims < head_dim)
        else:
            pages = tl.load(page_table + positions // page_size)
            readable = dims < head_dim
        slots = pages.to(tl.int64) * page_stride + positions % page_size * (kv_heads * head_dim)
        offsets = slots[:, None] + dims
        keys = tl.load(key_head + offsets, mask=readable, other=0.0)
        values = tl.load(value_head + offsets, mask=readable, other=0.0)

        scores = tl.dot(queries, tl.trans(keys)) * scale
        if cap > 0:
            scores = cap * (2 * tl.sigmoid(scores * (2 / cap)) - 1)  # which is tanh
        if masked:
            ages = query_positions[:, None] - positions[None, :]
            visible = present[None, :] & (ages >= 0)
            if window > 0:
                visible = visible & (ages < window)
            scores = tl.where(visible, scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * decay[:, None])
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak
    return weighted, peak, total
