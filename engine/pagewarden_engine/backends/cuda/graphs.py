"""Decode steps as CUDA graphs: one for each bucket of batch sizes, over static buffers."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pagewarden_engine.backends.cuda.batch import CudaBatch, aligned_offsets
from pagewarden_engine.backends.cuda.device import Gpu
from pagewarden_engine.model.backend import StepLayout
from pagewarden_engine.protocol.cache import CacheSpec

_BUCKETS = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32))


def bucket_sizes(max_running: int) -> list[int]:
    """Past the largest, a step is long enough to hide the launching of its kernels."""
    largest = min(max_running, _BUCKETS[-1])
    return [size for size in _BUCKETS if size < largest] + [largest]


@dataclass(frozen=True, slots=True)
class GraphShape:
    buckets: Sequence[int]  # increasing
    cache: CacheSpec
    max_context: int
    vocab_size: int
    spare_page: int  # in the pool, and in no sequence: the padding writes its keys here


class DecodeGraphs:
    """The graphs hold the pool's address, so they must not outlive that pool."""

    def __init__(self, gpu: Gpu, forward: Callable[[CudaBatch], Tensor], shape: GraphShape) -> None:
        """Raises CaptureError."""
        self._forward = forward  # also keeps the weights and the pool alive
        self._shape = shape
        self._pinned = gpu.device.type == "cuda"
        rows = shape.buckets[-1]
        self._counting = np.arange(rows, dtype=np.int32)
        # Slots (two words each), tokens, positions, key lengths and key starts: one copy a step.
        self._offsets = aligned_offsets([2 * rows, rows, rows, rows, rows + 1])
        self._inputs = torch.zeros(self._offsets[-1], dtype=torch.int32, device=gpu.device)
        width = shape.cache.entries_for(shape.max_context)
        self._page_tables = torch.zeros((rows, width), dtype=torch.int32, device=gpu.device)
        self._query_starts = torch.arange(rows + 1, dtype=torch.int32, device=gpu.device)
        self._logit_rows = torch.arange(rows, dtype=torch.int64, device=gpu.device)
        self._logits = torch.empty((rows, shape.vocab_size), dtype=torch.float32, device=gpu.device)

        none = self._counting[:0]
        self._stage(StepLayout(none, none, none, none.reshape(0, 1), none), rows)
        works = [
            partial(_compute, forward, self._batch(size), self._logits[:size])
            for size in reversed(shape.buckets)
        ]
        self._replays = gpu.capture(works)[::-1]

    def covers(self, layout: StepLayout) -> bool:
        """Whether every span is one token whose logits are wanted, and a bucket holds them all."""
        spans = len(layout.lengths)
        return len(layout.tokens) == spans <= len(self._counting) and np.array_equal(
            layout.logit_rows, self._counting[:spans]
        )

    def run(self, layout: StepLayout) -> Tensor:
        """Returns the logits, which the next run overwrites."""
        spans = len(layout.lengths)
        bucket = bisect_left(self._shape.buckets, spans)
        self._stage(layout, self._shape.buckets[bucket])
        self._replays[bucket]()
        return self._logits[:spans]

    def _batch(self, size: int) -> CudaBatch:
        slots, tokens, positions, key_lengths, key_starts = (
            self._inputs[offset:] for offset in self._offsets[:-1]
        )
        return CudaBatch(
            tokens=tokens[:size],
            positions=positions[:size],
            slots=slots[: 2 * size].view(torch.int64),
            query_starts=self._query_starts[: size + 1],
            key_starts=key_starts[: size + 1],
            key_lengths=key_lengths[:size],
            page_tables=self._page_tables[:size],
            logit_rows=self._logit_rows[:size],
            decodes=size,
            max_query_length=1,
            max_key_length=self._shape.max_context,
        )

    def _stage(self, layout: StepLayout, size: int) -> None:
        """Fills `size` rows. Those past the layout's are token 0 at the start of the spare page."""
        page_size, spare_page = self._shape.cache.page_size, self._shape.spare_page
        spans, width = layout.page_tables.shape
        end = self._offsets[-1]
        # Taken anew each step: torch reuses pinned memory only once the copies from it are done.
        host = torch.empty(end + size * width, dtype=torch.int32, pin_memory=self._pinned)
        staged = host.numpy()
        staged[:end] = 0
        slots, tokens, positions, key_lengths, key_starts, flat_tables = (
            staged[offset:] for offset in self._offsets
        )

        tables = flat_tables.reshape(size, width)
        tables[:spans] = layout.page_tables
        tables[spans:] = spare_page
        tokens[:spans] = layout.tokens
        positions[:spans] = layout.starts
        key_lengths[:size] = positions[:size] + 1
        key_lengths[:size].cumsum(out=key_starts[1 : size + 1])
        columns, within = np.divmod(positions[:size], page_size)
        pages = tables[self._counting[:size], columns].astype(np.int64)
        slots[: 2 * size].view(np.int64)[:] = pages * page_size + within

        self._inputs.copy_(host[:end], non_blocking=True)
        # Columns further right keep older page ids, which lie past every sequence's end.
        self._page_tables[:size, :width].copy_(host[end:].view(size, width), non_blocking=True)


def _compute(forward: Callable[[CudaBatch], Tensor], batch: CudaBatch, logits: Tensor) -> None:
    logits.copy_(forward(batch))
