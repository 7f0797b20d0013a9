"""A step's layout, in the form that the GPU kernels read."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pagewarden_engine.model.backend import StepLayout


@dataclass(frozen=True, slots=True)
class CudaBatch:
    """The tensors are on the device. Under a graph they are static buffers."""

    tokens: Tensor  # int32 [tokens]
    positions: Tensor  # int32 [tokens]
    slots: Tensor  # int64 [tokens], page * page_size + offset
    query_starts: Tensor  # int32 [spans + 1], cumulative span lengths
    key_starts: Tensor  # int32 [spans + 1], cumulative key_lengths
    key_lengths: Tensor  # int32 [spans], cached and new tokens
    page_tables: Tensor  # int32 [spans, width], stride(1) == 1; unused entries are valid page ids
    logit_rows: Tensor  # int64 [outputs]
    decodes: int  # this many leading spans have length 1; later ones may too
    # Upper bounds, known on the host. Under a graph, max_key_length is the whole context window.
    max_query_length: int
    max_key_length: int


def make_batch(layout: StepLayout, page_size: int, device: torch.device) -> CudaBatch:
    """Sends a layout to the device in one copy, without waiting for that device."""
    lengths = layout.lengths
    key_lengths = layout.starts + lengths
    query_starts = cumulative(lengths)
    spans = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(spans)) + (layout.starts - query_starts[:-1])[spans]
    pages = layout.page_tables[spans, positions // page_size].astype(np.int64)
    parts = [
        layout.tokens,
        positions.astype(np.int32),
        (pages * page_size + positions % page_size).view(np.int32),
        query_starts,
        cumulative(key_lengths),
        key_lengths,
        layout.page_tables.ravel(),
        layout.logit_rows.astype(np.int64).view(np.int32),
    ]
    sizes = [len(part) for part in parts]
    offsets = aligned_offsets(sizes)
    # torch reuses pinned memory only once the copy from it has finished.
    host = torch.empty(offsets[-1], dtype=torch.int32, pin_memory=device.type == "cuda")
    staged = host.numpy()
    for part, offset in zip(parts, offsets, strict=False):
        staged[offset : offset + len(part)] = part
    sent = host.to(device, non_blocking=True)
    views = [sent[offset : offset + size] for offset, size in zip(offsets, sizes, strict=False)]

    longer = (lengths > 1).nonzero()[0]
    return CudaBatch(
        tokens=views[0],
        positions=views[1],
        slots=views[2].view(torch.int64),
        query_starts=views[3],
        key_starts=views[4],
        key_lengths=views[5],
        page_tables=views[6].view(layout.page_tables.shape),
        logit_rows=views[7].view(torch.int64),
        decodes=int(longer[0]) if len(longer) else len(lengths),
        max_query_length=int(lengths.max()),
        max_key_length=int(key_lengths.max()),
    )


def cumulative(lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    """Running totals, from zero: one more entry than there are lengths."""
    totals = np.zeros(len(lengths) + 1, np.int32)
    lengths.cumsum(out=totals[1:])
    return totals


def aligned_offsets(sizes: list[int]) -> list[int]:
    """Where int32 arrays of these sizes start in one buffer, and then where the last one ends.

    Each starts at a multiple of 16 bytes: Triton compiles a kernel again for any other pointer.
    """
    offsets = [0]
    for size in sizes:
        offsets.append(offsets[-1] + size + -size % 4)
    return offsets
