"""RoPE and the write to the pool, in one pass over a step's queries, keys and values."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pagewarden_engine.backends.cuda.batch import CudaBatch
from pagewarden_engine.backends.cuda.pool import PagedKeys
from pagewarden_engine.model.backend import AttentionSpec


class Angles(NamedTuple):
    """A Rotary, on the device."""

    cos: Tensor
    sin: Tensor
    query_scales: Tensor | None


def rotate_and_store(
    qkv: Tensor, paged: PagedKeys, batch: CudaBatch, spec: AttentionSpec, angles: Angles
) -> None:
    """Rotates the queries in place, and writes any keys, rotated, and values to their slots."""
    group = spec.heads // spec.kv_heads
    page_tables = batch.page_tables[paged.table]
    _rotate_and_store[(qkv.shape[0], spec.kv_heads)](
        qkv,
        paged.keys,
        paged.values,
        *angles,
        batch.positions,
        batch.spans,
        page_tables,
        page_tables.stride(0),
        width=qkv.shape[1],
        kv_heads=spec.kv_heads,
        group=group,
        half=spec.head_dim // 2,
        pairs=angles.cos.shape[1],
        padded_group=triton.next_power_of_2(group),
        padded_half=triton.next_power_of_2(spec.head_dim // 2),
        page_size=paged.keys.shape[1],
        page_stride=paged.keys.stride(0),
        stores=spec.stores,
        num_warps=1,  # a second warp could read a query that the first has already rotated
    )


@triton.jit(do_not_specialize=["positions", "spans", "page_tables", "table_stride"])
def _rotate_and_store(
    qkv: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    query_scales: tl.tensor,
    positions: tl.tensor,
    spans: tl.tensor,
    page_tables: tl.tensor,
    table_stride: tl.tensor,
    width: tl.constexpr,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    half: tl.constexpr,
    pairs: tl.constexpr,
    padded_group: tl.constexpr,
    padded_half: tl.constexpr,
    page_size: tl.constexpr,
    page_stride: tl.constexpr,
    stores: tl.constexpr,
) -> None:
    """A program takes one token's KV head and the queries that share it."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    position = tl.load(positions + token).to(tl.int64)
    pair = tl.arange(0, padded_half)[None, :]
    inside, turns = pair < half, pair < pairs
    low, high = pair, pair + pairs
    if pairs < half:  # the dimensions that stay are paired too, and turn by no angle
        low, high = tl.where(turns, low, high), tl.where(turns, high, pair + half)

    row = qkv + token * width
    members = tl.arange(0, padded_group)[:, None]
    is_query = inside & (members < group)
    queries = row + (kv_head * group + members) * (2 * half)

    # Every load comes before the first store, so that they all wait for memory together.
    cos = tl.load(cos_table + position * pairs + pair, mask=turns, other=1.0)
    sin = tl.load(sin_table + position * pairs + pair, mask=turns, other=0.0)
    query_low = tl.load(queries + low, mask=is_query, other=0.0).to(tl.float32)
    query_high = tl.load(queries + high, mask=is_query, other=0.0).to(tl.float32)
    if query_scales is not None:
        query_scale = tl.load(query_scales + position)
        query_low, query_high = query_low * query_scale, query_high * query_scale

    if stores:
        key = row + (kv_heads * group + kv_head) * (2 * half)
        value = key + kv_heads * 2 * half
        key_low = tl.load(key + low, mask=inside, other=0.0).to(tl.float32)
        key_high = tl.load(key + high, mask=inside, other=0.0).to(tl.float32)
        value_low = tl.load(value + low, mask=inside, other=0.0).to(tl.float32)
        value_high = tl.load(value + high, mask=inside, other=0.0).to(tl.float32)
        page_table = page_tables + tl.load(spans + token).to(tl.int64) * table_stride
        page = tl.load(page_table + position // page_size).to(tl.int64)

        target = page * page_stride + (position % page_size * kv_heads + kv_head) * (2 * half)
        # Attention hides a later token's value by a weight of zero, and zero times NaN would spoil
        # the earlier tokens, whose pages others may share. So a value that is not finite spoils
        # its key instead.
        finite = (tl.abs(value_low) < float("inf")) & (tl.abs(value_high) < float("inf"))
        rotated_low = tl.where(finite, key_low * cos - key_high * sin, float("nan"))
        tl.store(key_pool + target + low, rotated_low, mask=inside)
        tl.store(key_pool + target + high, key_high * cos + key_low * sin, mask=inside)
        tl.store(value_pool + target + low, tl.where(finite, value_low, 0.0), mask=inside)
        tl.store(value_pool + target + high, tl.where(finite, value_high, 0.0), mask=inside)

    tl.store(queries + low, query_low * cos - query_high * sin, mask=is_query)
    tl.store(queries + high, query_high * cos + query_low * sin, mask=is_query)
