"""Compares one attention step with the reference's, over a pool that is full of NaN."""

import numpy as np
import torch

from pagewarden_engine.backends.cuda.backend import CudaBackend
from pagewarden_engine.backends.reference import ReferenceBackend
from pagewarden_engine.model.backend import AttentionSpec, StepLayout
from pagewarden_engine.model.rope import rotary_table
from pagewarden_engine.protocol.cache import CacheSpec

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def assert_close(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def shuffled_layout(spans, page_size):
    """Spans are (cached, new) token counts. Page 0, which pads the tables, belongs to none."""
    starts, lengths = np.array(spans, np.int32).T.copy()
    counts = -(-(starts + lengths) // page_size)
    pages = np.random.default_rng(0).permutation(counts.sum()) + 1
    tables = np.zeros((len(spans), counts.max() + 1), np.int32)
    for table, owned in zip(tables, np.split(pages, counts.cumsum()[:-1]), strict=True):
        table[: len(owned)] = owned
    tokens = np.zeros(lengths.sum(), np.int32)
    return StepLayout(tokens, starts, lengths, tables, lengths.cumsum(dtype=np.int32) - 1)


def check_attention(
    device, dtype, attention, spans, *,
    page_size=16, heads=4, kv_heads=2, head_dim=16, window=None, adjust=lambda batch: batch,
):  # fmt: skip
    layout = shuffled_layout(spans, page_size)
    rotary = rotary_table(head_dim, 10_000.0, None, max(map(sum, spans)))
    spec = AttentionSpec(1, heads, kv_heads, head_dim, head_dim**-0.5, rotary, window)
    cache, pages = CacheSpec(page_size, 2, kv_heads, head_dim), int(layout.page_tables.max()) + 1
    backend, reference = CudaBackend(device, dtype, attention), ReferenceBackend("cpu", dtype)
    attend, attend_exactly = backend.attention(spec), reference.attention(spec)
    backend.allocate_pool(cache, pages)
    reference.allocate_pool(cache, pages)

    random = torch.Generator().manual_seed(0)
    exact_batch = reference.prepare(layout)
    exact_pool = reference._pool.fill_(torch.nan)[spec.layer]
    for span, (cached, _) in zip(exact_batch.spans, spans, strict=True):
        history = torch.randn(2, cached, kv_heads, head_dim, generator=random)
        exact_pool[:, span.slots[:cached]] = history.to(dtype)
    for pool, exact in zip(backend._pool[spec.layer], exact_pool, strict=True):
        pool.copy_(exact.view_as(pool))

    width = (heads + 2 * kv_heads) * head_dim
    qkv = torch.randn(len(layout.tokens), width, generator=random).to(dtype)
    expected = attend_exactly(qkv.float(), exact_batch)
    actual = attend(qkv.to(device, copy=True), adjust(backend.prepare(layout)))

    assert actual.is_contiguous()
    assert_close(actual, expected)
    written = torch.stack(backend._pool[spec.layer]).view_as(exact_pool)
    assert torch.equal(written.isnan().cpu(), exact_pool.isnan())
    assert_close(written.nan_to_num(), exact_pool.nan_to_num().float())
    assert not torch.stack(backend._pool[0]).any(), "another layer's pool was written"
