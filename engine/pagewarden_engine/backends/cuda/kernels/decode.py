"""Paged attention for spans of one token, split along the keys so that few spans fill a GPU.

A span's keys are cut into splits of a fixed size, and each of its lanes takes a run of whole
splits. The host picks the number of lanes, which bounds the grid and the scratch memory however
long the context window is. The device finds each lane's run from the span's real length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pagewarden_engine.backends.cuda.batch import CudaBatch
from pagewarden_engine.backends.cuda.kernels.softmax import (
    LOG2_E,
    STAGES,
    attend_range,
    empty_state,
    pad_for_dot,
    sink_weights,
)
from pagewarden_engine.backends.cuda.pool import PagedKeys
from pagewarden_engine.model.backend import AttentionSpec

SPLIT = 256  # keys
MAX_LANES = 32
# Several waves on a large GPU: one long span among many short ones is still shared out, while
# the programs that find nothing to do stay few.
_TARGET_PROGRAMS = 4096
_TILE_ELEMENTS = 8192  # of keys, and as many of values: what shared memory has room for


def attend_decodes(
    qkv: Tensor,
    paged: PagedKeys,
    batch: CudaBatch,
    spec: AttentionSpec,
    sinks: Tensor | None,
    attended: Tensor,
) -> None:
    """Fills the first batch.decodes rows of `attended`."""
    group = spec.heads // spec.kv_heads
    padded_dim = pad_for_dot(spec.head_dim)
    page_tables = batch.page_tables[paged.table]
    lanes = min(
        MAX_LANES,
        triton.cdiv(_TARGET_PROGRAMS, batch.decodes * spec.kv_heads),
        triton.cdiv(min(batch.max_key_length, spec.window or batch.max_key_length), SPLIT),
    )
    means = qkv.new_empty((batch.decodes, spec.heads, lanes, spec.head_dim), dtype=torch.float32)
    log_totals = qkv.new_empty((batch.decodes, spec.heads, lanes), dtype=torch.float32)
    shared = {
        "head_dim": spec.head_dim,
        "padded_dim": padded_dim,
        "window": spec.window or 0,
        "split": SPLIT,
    }
    # Lanes are the slowest axis, so that the idle ones start last.
    _decode[(spec.kv_heads, batch.decodes, lanes)](
        qkv,
        paged.keys,
        paged.values,
        means,
        log_totals,
        batch.key_lengths,
        page_tables,
        page_tables.stride(0),
        spec.scale * LOG2_E,
        width=qkv.shape[1],
        kv_heads=spec.kv_heads,
        group=group,
        padded_group=pad_for_dot(group),
        page_size=paged.keys.shape[1],
        page_stride=paged.keys.stride(0),
        cap=(spec.score_cap or 0) * LOG2_E,
        key_tile=min(64, _TILE_ELEMENTS // padded_dim),
        num_warps=4,
        num_stages=STAGES,
        **shared,
    )
    _merge[(spec.heads, batch.decodes)](
        means, log_totals, sinks, attended, batch.key_lengths, lanes, max_lanes=MAX_LANES, **shared
    )


@triton.jit
def _share_out(
    length: tl.tensor, lanes: tl.tensor, window: tl.constexpr, split: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns how many keys the query sees, and how many of those a lane takes."""
    seen = length
    if window > 0:
        seen = tl.minimum(length, window)
    return seen, tl.cdiv(seen, lanes * split) * split


@triton.jit(do_not_specialize=["key_lengths", "page_tables", "table_stride"])
def _decode(
    qkv: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    key_lengths: tl.tensor,
    page_tables: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    width: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    padded_group: tl.constexpr,
    head_dim: tl.constexpr,
    padded_dim: tl.constexpr,
    page_size: tl.constexpr,
    page_stride: tl.constexpr,
    cap: tl.constexpr,
    window: tl.constexpr,
    split: tl.constexpr,
    key_tile: tl.constexpr,
) -> None:
    """A program reads one lane of one KV head, once, for all the queries that share the head."""
    kv_head = tl.program_id(0)
    span = tl.program_id(1).to(tl.int64)
    lane = tl.program_id(2)
    lanes = tl.num_programs(2)
    length = tl.load(key_lengths + span)
    seen, share = _share_out(length, lanes, window, split)
    start = length - seen + lane * share
    if start >= length:
        return

    members = tl.arange(0, padded_group)
    heads = kv_head * group + members
    dims = tl.arange(0, padded_dim)[None, :]
    inside = (members < group)[:, None] & (dims < head_dim)
    row = qkv + span * width
    queries = tl.load(row + heads[:, None] * head_dim + dims, mask=inside, other=0.0)

    positions = tl.zeros([padded_group], tl.int32) + (length - 1)
    weighted, peak, total = empty_state(padded_group, padded_dim)
    weighted, peak, total = attend_range(
        weighted, peak, total, queries, positions,
        key_pool + kv_head * head_dim, value_pool + kv_head * head_dim,
        page_tables + span * table_stride, start, tl.minimum(start + share, length), scale,
        kv_heads, head_dim, padded_dim, page_size, page_stride, window, cap, key_tile, masked=True,
    )  # fmt: skip

    parts = (span * (kv_heads * group) + heads) * lanes + lane
    tl.store(means + parts[:, None] * head_dim + dims, weighted / total[:, None], mask=inside)
    tl.store(log_totals + parts, peak + tl.log2(total), mask=members < group)


@triton.jit(do_not_specialize=["key_lengths", "lanes"])
def _merge(
    means: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    attended: tl.tensor,
    key_lengths: tl.tensor,
    lanes: tl.tensor,
    max_lanes: tl.constexpr,
    head_dim: tl.constexpr,
    padded_dim: tl.constexpr,
    window: tl.constexpr,
    split: tl.constexpr,
) -> None:
    """Averages one head's lanes by their softmax totals, in a fixed order and with no atomics."""
    span = tl.program_id(1).to(tl.int64)
    head = span * tl.num_programs(0) + tl.program_id(0)
    seen, share = _share_out(tl.load(key_lengths + span), lanes, window, split)
    lane = tl.arange(0, max_lanes)
    written = lane < tl.cdiv(seen, share)
    parts = head * lanes + lane
    dims = tl.arange(0, padded_dim)

    logs = tl.load(log_totals + parts, mask=written, other=float("-inf"))
    lane_means = tl.load(
        means + parts[:, None] * head_dim + dims[None, :],
        mask=written[:, None] & (dims < head_dim)[None, :],
        other=0.0,
    )
    peak = tl.max(logs, 0)
    weights = tl.exp2(logs - peak)
    total = tl.sum(weights, 0)
    if sinks is not None:
        total += sink_weights(sinks + tl.program_id(0), peak)
    mean = tl.sum(lane_means * weights[:, None], 0) / total
    tl.store(attended + head * head_dim + dims, mean, mask=dims < head_dim)
