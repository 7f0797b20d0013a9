"""Attention over the pool by the flash-attn package, version 2.8.

Reused pages need no clearing. Past a sequence's end, its paged kernel loads zeros for the values
and overwrites the scores with -inf, so a stale NaN there has no way into the output.
"""

from flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache
from torch import Tensor

from pagewarden_engine.backends.cuda.batch import CudaBatch
from pagewarden_engine.model.backend import AttentionSpec


def attend(
    qkv: Tensor, key_pool: Tensor, value_pool: Tensor, batch: CudaBatch, spec: AttentionSpec
) -> Tensor:
    """Returns [tokens, heads * head_dim]. The queries are rotated and the pool is written."""
    queries = qkv.view(qkv.shape[0], -1, spec.head_dim)[:, : spec.heads]
    window = (-1, -1) if spec.window is None else (spec.window - 1, 0)
    decodes = batch.decodes

    def attend_decodes() -> Tensor:
        decoded: Tensor = flash_attn_with_kvcache(
            queries[:decodes, None],
            key_pool,
            value_pool,
            cache_seqlens=batch.key_lengths[:decodes],
            block_table=batch.page_tables[:decodes],
            softmax_scale=spec.scale,
            causal=True,
            window_size=window,
        )
        return decoded[:, 0]

    if decodes == batch.key_lengths.shape[0]:
        return attend_decodes().flatten(1).contiguous()

    # The starts index the whole batch's rows, so this leaves the decodes' rows unwritten.
    attended: Tensor = flash_attn_varlen_func(
        queries,
        key_pool,
        value_pool,
        cu_seqlens_q=batch.query_starts[decodes:],
        cu_seqlens_k=batch.key_starts[decodes:],
        # A bound of 1 takes a shortcut that ignores the starts and assumes one row a span.
        max_seqlen_q=max(batch.max_query_length, 2),
        max_seqlen_k=batch.max_key_length,
        softmax_scale=spec.scale,
        causal=True,
        window_size=window,
        block_table=batch.page_tables[decodes:],
    )
    if decodes > 0:
        attended[:decodes] = attend_decodes()
    return attended.flatten(1)
