"""Paged attention for spans of any length."""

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

# Rows, keys and warps, by a head's padded size. These fit the 99 KiB of shared memory on sm86 and
# sm89, the least of any supported GPU.
_TILES = {128: (128, 64, 8), 256: (64, 16, 4), 512: (16, 16, 4)}


def attend_prefills(
    qkv: Tensor,
    paged: PagedKeys,
    batch: CudaBatch,
    spec: AttentionSpec,
    sinks: Tensor | None,
    attended: Tensor,
) -> None:
    """Fills the rows of `attended` that belong to the spans after the batch's decodes."""
    group = spec.heads // spec.kv_heads
    padded_dim = pad_for_dot(spec.head_dim)
    page_tables = batch.page_tables[paged.table]
    row_tile, key_tile, warps = _TILES[max(padded_dim, min(_TILES))]
    spans = batch.key_lengths.shape[0] - batch.decodes
    _prefill[(triton.cdiv(batch.max_query_length * group, row_tile), spec.kv_heads, spans)](
        qkv,
        paged.keys,
        paged.values,
        sinks,
        attended,
        batch.query_starts,
        batch.key_lengths,
        page_tables,
        page_tables.stride(0),
        batch.decodes,
        spec.scale * LOG2_E,
        width=qkv.shape[1],
        kv_heads=spec.kv_heads,
        group=group,
        head_dim=spec.head_dim,
        padded_dim=padded_dim,
        page_size=paged.keys.shape[1],
        page_stride=paged.keys.stride(0),
        cap=(spec.score_cap or 0) * LOG2_E,
        window=spec.window or 0,
        row_tile=row_tile,
        key_tile=key_tile,
        num_warps=warps,
        num_stages=STAGES,
    )


@triton.jit(
    do_not_specialize=["query_starts", "key_lengths", "page_tables", "table_stride", "first_span"]
)
def _prefill(
    qkv: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    sinks: tl.tensor,
    attended: tl.tensor,
    query_starts: tl.tensor,
    key_lengths: tl.tensor,
    page_tables: tl.tensor,
    table_stride: tl.tensor,
    first_span: tl.tensor,
    scale: tl.tensor,
    width: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    head_dim: tl.constexpr,
    padded_dim: tl.constexpr,
    page_size: tl.constexpr,
    page_stride: tl.constexpr,
    cap: tl.constexpr,
    window: tl.constexpr,
    row_tile: tl.constexpr,
    key_tile: tl.constexpr,
) -> None:
    """A row is a (token, head of the group) pair, so that even a short span fills a tile."""
    # The last tiles see the most keys, so they start first.
    first_row = (tl.num_programs(0) - 1 - tl.program_id(0)) * row_tile
    kv_head = tl.program_id(1)
    span = first_span + tl.program_id(2)
    query_start = tl.load(query_starts + span)
    length = tl.load(query_starts + span + 1) - query_start
    if first_row >= length * group:
        return
    cached = tl.load(key_lengths + span) - length

    rows = first_row + tl.arange(0, row_tile)
    # Rows past the span's end repeat its last token, and are not stored.
    indices = tl.minimum(rows // group, length - 1)
    tokens = (query_start + indices).to(tl.int64)[:, None]
    dims = tl.arange(0, padded_dim)[None, :]
    heads = kv_head * group + rows % group
    columns = heads[:, None] * head_dim + dims
    qkv_rows = qkv + tokens * width
    queries = tl.load(qkv_rows + columns, mask=dims < head_dim, other=0.0)

    positions = cached + indices
    first_position = cached + first_row // group
    end = cached + tl.minimum((first_row + row_tile - 1) // group + 1, length)
    key_head = key_pool + kv_head * head_dim
    value_head = value_pool + kv_head * head_dim
    page_table = page_tables + span.to(tl.int64) * table_stride

    weighted, peak, total = empty_state(row_tile, padded_dim)
    if window > 0:
        masked_start = tl.maximum(first_position - window + 1, 0)
    else:
        masked_start = first_position // key_tile * key_tile
        weighted, peak, total = attend_range(
            weighted, peak, total, queries, positions, key_head, value_head, page_table,
            0, masked_start, scale,
            kv_heads, head_dim, padded_dim, page_size, page_stride, window, cap, key_tile,
            masked=False,
        )  # fmt: skip
    weighted, peak, total = attend_range(
        weighted, peak, total, queries, positions, key_head, value_head, page_table,
        masked_start, end, scale,
        kv_heads, head_dim, padded_dim, page_size, page_stride, window, cap, key_tile, masked=True,
    )  # fmt: skip
    if sinks is not None:
        total += sink_weights(sinks + heads, peak)

    tl.store(
        attended + tokens * (group * kv_heads * head_dim) + columns,
        weighted / total[:, None],
        mask=(rows < length * group)[:, None] & (dims < head_dim),
    )
