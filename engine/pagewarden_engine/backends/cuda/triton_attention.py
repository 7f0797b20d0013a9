"""Attention over the pool by our own Triton kernels."""

from torch import Tensor

from pagewarden_engine.backends.cuda.batch import CudaBatch
from pagewarden_engine.backends.cuda.kernels.decode import attend_decodes
from pagewarden_engine.backends.cuda.kernels.prefill import attend_prefills
from pagewarden_engine.backends.cuda.pool import PagedKeys
from pagewarden_engine.model.backend import AttentionSpec


def attend(
    qkv: Tensor, paged: PagedKeys, batch: CudaBatch, spec: AttentionSpec, sinks: Tensor | None
) -> Tensor:
    """Returns [tokens, heads * head_dim]. The queries are rotated and the pool is written."""
    attended = qkv.new_empty((qkv.shape[0], spec.heads * spec.head_dim))
    if batch.decodes > 0:
        attend_decodes(qkv, paged, batch, spec, sinks, attended)
    if batch.decodes < batch.key_lengths.shape[0]:
        attend_prefills(qkv, paged, batch, spec, sinks, attended)
    return attended
