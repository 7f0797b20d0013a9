"""The two paged entry points of flash-attn 2.8.3's csrc/flash_attn/flash_api.cpp, in plain torch.

They refuse what the C++ refuses, and also what it would accept and then fault on: misaligned rows
and page ids outside the pool. An option that is not modelled here is refused, never ignored.
"""

import itertools

import torch

_LARGEST_BLOCK = 256  # keys that the kernel loads at once


def varlen_fwd(
    q, k, v, out, cu_seqlens_q, cu_seqlens_k, seqused_k, leftpad_k, block_table, alibi_slopes,
    max_seqlen_q, max_seqlen_k, dropout, scale, zero_tensors, causal, left, right, softcap,
    return_softmax, generator, /,
):  # fmt: skip
    _not_modelled(out, seqused_k, leftpad_k, alibi_slopes, generator)
    _check(not (dropout or zero_tensors or return_softmax), "option is not modelled")
    _check_host_integers(max_seqlen_q, max_seqlen_k, left, right)
    _check(q.dim() == 3, "q must have shape (total_q, num_heads, head_size)")
    spans = cu_seqlens_q.numel() - 1
    _check_paged(q, k, v, block_table, spans)
    _check_lengths("cu_seqlens_q", cu_seqlens_q, spans + 1, q.device)
    _check_lengths("cu_seqlens_k", cu_seqlens_k, spans + 1, q.device)

    causal = causal and max_seqlen_q != 1
    right = 0 if causal else right
    if max_seqlen_q == 1 and q.shape[1] > k.shape[2] and left < 0 and right < 0:
        # The C++ folds each group into the query axis, and drops cu_seqlens_q.
        _check(len(q) == spans, "q cannot be reshaped to one row a sequence")
        cu_seqlens_q = torch.arange(spans + 1)
    left, right = (-1 if side >= max_seqlen_k else side for side in (left, right))

    out = torch.full_like(q, torch.nan)  # what the kernel does not write is uninitialized
    bounds = list(itertools.pairwise(cu_seqlens_q.tolist()))
    key_lengths = cu_seqlens_k.diff().tolist()
    for (first, end), length, table in zip(bounds, key_lengths, block_table, strict=True):
        _check(0 <= first <= end <= len(q), "cu_seqlens_q points outside q")
        attended = _attend(
            q[first:end], k, v, table, length, max_seqlen_k, scale, softcap, left, right
        )
        out[first:end][:max_seqlen_q] = attended[:max_seqlen_q]
    log_sums = q.new_full((q.shape[1], len(q)), torch.nan, dtype=torch.float32)
    return [out, log_sums, q.new_empty(0), q.new_empty(2, dtype=torch.int64)]


def fwd_kvcache(
    q, k, v, new_k, new_v, seqlens_k, rotary_cos, rotary_sin, cache_batch_idx, leftpad_k,
    block_table, alibi_slopes, out, scale, causal, left, right, softcap, interleaved, num_splits, /,
):  # fmt: skip
    _not_modelled(new_k, new_v, rotary_cos, rotary_sin, cache_batch_idx, leftpad_k)
    _not_modelled(alibi_slopes, out)
    _check_host_integers(left, right, num_splits)
    _check(q.dim() == 4, "q must have shape (batch_size, seqlen_q, num_heads, head_size)")
    spans, queries, heads, _ = q.shape
    _check_paged(q, k, v, block_table, spans)
    _check_lengths("seqlens_k", seqlens_k, spans, q.device)
    _check(num_splits <= 128, "num_splits > 128 not supported")

    right = 0 if causal and queries != 1 else right
    capacity = block_table.shape[1] * k.shape[1]
    out = torch.stack(
        [
            _attend(rows, k, v, table, length, capacity, scale, softcap, left, right)
            for rows, table, length in zip(q, block_table, seqlens_k.tolist(), strict=True)
        ]
    )
    return [out, q.new_full((spans, heads, queries), torch.nan, dtype=torch.float32)]


def _attend(queries, k, v, table, length, max_length, scale, softcap, left, right):
    """Masks align bottom-right. Keys past max_length are dropped with no error, as upstream.

    A window's first keys are loaded from the start of their block, and hidden only by the mask.
    """
    page_size = k.shape[1]
    _check(length <= len(table) * page_size, "a sequence is longer than its block_table row")
    oldest = max(length - len(queries) - left, 0) if left >= 0 else 0
    first = oldest - oldest % _LARGEST_BLOCK
    positions = torch.arange(first, min(length, max_length), device=k.device)
    pages = table[positions // page_size].long()
    _check(bool(((pages >= 0) & (pages < len(k))).all()), "a page id is outside the pool")
    group = queries.shape[1] // k.shape[2]
    keys, values = (
        pool[pages, positions % page_size].float().repeat_interleave(group, 1) for pool in (k, v)
    )
    ages = torch.arange(length - len(queries), length, device=k.device)[:, None] - positions
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if left >= 0:
        scores.masked_fill_(ages > left, -torch.inf)
    if right >= 0:
        scores.masked_fill_(-ages > right, -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(queries.dtype)


def _check_paged(q, k, v, block_table, spans):
    _check(block_table is not None, "an unpaged cache is not modelled")
    _check(q.dtype in (torch.float16, torch.bfloat16), "only fp16 and bf16 are supported")
    _check(q.dtype == k.dtype == v.dtype, "query, key and value must have the same dtype")
    _check(q.device == k.device == v.device == block_table.device, "a tensor is off the device")
    _check(block_table.dtype == torch.int32, "block_table must have dtype torch.int32")
    for tensor in (q, k, v, block_table):
        _check(tensor.stride(-1) == 1, "a tensor must have a contiguous last dimension")
    _check(spans > 0, "batch size must be positive")
    _check(block_table.dim() == 2 and len(block_table) == spans, "block_table has the wrong shape")
    heads, head_dim = q.shape[-2:]
    _check(k.dim() == 4 and k.shape == v.shape and k.shape[3] == head_dim, "k or v has a bad shape")
    _check(k.shape[1] % 256 == 0, "the page size must be divisible by 256")
    _check(head_dim <= 256, "the head dimension must be at most 256")
    # For any other size, the kvcache call would copy the whole pool to pad it.
    _check(head_dim % 8 == 0, "the head dimension must be a multiple of 8")
    _check(heads % k.shape[2] == 0, "the key heads must divide the query heads")
    for tensor in (q, k, v):
        offsets = (tensor.storage_offset(), *tensor.stride()[:-1])
        _check(all(offset % 8 == 0 for offset in offsets), "rows must be aligned to 16 bytes")


def _check_lengths(name, tensor, size, device):
    _check(tensor.dtype == torch.int32, f"{name} must have dtype int32")
    _check(tensor.device == device, f"{name} is off the device")
    _check(tensor.is_contiguous(), f"{name} must be contiguous")
    _check(tensor.shape == (size,), f"{name} must have shape ({size},)")


def _check_host_integers(*values):
    _check(all(isinstance(value, int) for value in values), "a bound must be a Python int")


def _not_modelled(*options):
    _check(all(option is None for option in options), "option is not modelled")


def _check(condition, message):
    if not condition:
        raise RuntimeError(message)
