"""RoPE and the write to the pool, in one pass over a step's queries, keys and values."""

import triton
import triton.language as tl
from torch import Tensor

from pagewarden_engine.backends.cuda.batch import CudaBatch
from pagewarden_engine.model.backend import AttentionSpec


def rotate_and_store(
    qkv: Tensor,
    key_pool: Tensor,
    value_pool: Tensor,
    batch: CudaBatch,
    spec: AttentionSpec,
    cos: Tensor,
    sin: Tensor,
) -> None:
    """Rotates the queries in place, and writes the rotated keys and the values to their slots.

    cos and sin are the spec's, on the device. A pool is [pages, page size, KV heads, head dim].
    """
    group = spec.heads // spec.kv_heads
    _rotate_and_store[(qkv.shape[0], spec.kv_heads)](
        qkv,
        key_pool,
        value_pool,
        cos,
        sin,
        batch.positions,
        batch.slots,
        kv_heads=spec.kv_heads,
        group=group,
        half=spec.head_dim // 2,
        padded_group=triton.next_power_of_2(group),
        padded_half=triton.next_power_of_2(spec.head_dim // 2),
        num_warps=1,  # a second warp could read a query that the first has already rotated
    )


@triton.jit(do_not_specialize=["positions", "slots"])
def _rotate_and_store(
    qkv: tl.tensor,
    key_pool: tl.tensor,
    value_pool: tl.tensor,
    cos_table: tl.tensor,
    sin_table: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    half: tl.constexpr,
    padded_group: tl.constexpr,
    padded_half: tl.constexpr,
) -> None:
    """A program takes one token's KV head and the queries that share it."""
    token = tl.program_id(0).to(tl.int64)
    kv_head = tl.program_id(1)
    dims = tl.arange(0, padded_half)[None, :]
    inside = dims < half
    angles = tl.load(positions + token).to(tl.int64) * half + dims
    slot = tl.load(slots + token)

    row = qkv + token * ((group + 2) * kv_heads * 2 * half) + dims
    members = tl.arange(0, padded_group)[:, None]
    is_query = inside & (members < group)
    queries = row + (kv_head * group + members) * (2 * half)
    key = row + (kv_heads * group + kv_head) * (2 * half)
    value = key + kv_heads * 2 * half

    # Every load comes before the first store, so that they all wait for memory together.
    cos = tl.load(cos_table + angles, mask=inside, other=0.0)
    sin = tl.load(sin_table + angles, mask=inside, other=0.0)
    query_low = tl.load(queries, mask=is_query, other=0.0).to(tl.float32)
    query_high = tl.load(queries + half, mask=is_query, other=0.0).to(tl.float32)
    key_low = tl.load(key, mask=inside, other=0.0).to(tl.float32)
    key_high = tl.load(key + half, mask=inside, other=0.0).to(tl.float32)
    value_low = tl.load(value, mask=inside, other=0.0).to(tl.float32)
    value_high = tl.load(value + half, mask=inside, other=0.0).to(tl.float32)

    target = (slot * kv_heads + kv_head) * (2 * half) + dims
    tl.store(queries, query_low * cos - query_high * sin, mask=is_query)
    tl.store(queries + half, query_high * cos + query_low * sin, mask=is_query)
    # Attention hides a later token's value by a weight of zero, and zero times NaN would spoil the
    # earlier tokens, whose pages others may share. So a value that is not finite spoils its key.
    finite = (tl.abs(value_low) < float("inf")) & (tl.abs(value_high) < float("inf"))
    rotated_low = tl.where(finite, key_low * cos - key_high * sin, float("nan"))
    tl.store(key_pool + target, rotated_low, mask=inside)
    tl.store(key_pool + target + half, key_high * cos + key_low * sin, mask=inside)
    tl.store(value_pool + target, tl.where(finite, value_low, 0.0), mask=inside)
    tl.store(value_pool + target + half, tl.where(finite, value_high, 0.0), mask=inside)
