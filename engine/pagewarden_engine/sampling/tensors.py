"""The forms that the sampler's tensors take."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

# Rows are padded to whole tiles, and searched in two stages: for a tile, then within it. Sums and
# maxima are vectorized on a CPU, but cumsum and topk are not, so those see only short rows.
TILE = 256


def pad_to_tiles(scores: Tensor) -> Tensor:
    missing = -scores.shape[1] % TILE
    return functional.pad(scores, (0, missing), value=-torch.inf) if missing else scores


def tiled(rows: Tensor) -> Tensor:
    """A view of [rows, width] as [rows, tiles, TILE]."""
    return rows.view(rows.shape[0], -1, TILE)


def gather_tiles(tiles: Tensor, chosen: Tensor) -> Tensor:
    """From [rows, tiles, TILE] and indices [rows, count], returns [rows, count * TILE]."""
    return tiles.gather(1, chosen[:, :, None].expand(-1, -1, TILE)).flatten(1)


def upload(values: NDArray[Any], like: Tensor) -> Tensor:
    """Sends an array to a tensor's device, without waiting for that device."""
    # A copy, because a field of a record array has strides that torch may not accept.
    host = torch.from_numpy(values.copy())
    # From memory that is not pinned, CUDA may hold the copy until the model's step has finished.
    return host.pin_memory().to(like.device, non_blocking=True) if like.is_cuda else host


def can_inspect(tensor: Tensor) -> bool:
    """Whether the host can read values for free, as every CPU shortcut needs to."""
    return tensor.is_cpu


def take_rows(rows: Tensor, indices: NDArray[np.intp]) -> Tensor:
    """The rows at these increasing indices. If that is all of them, nothing is copied."""
    return rows if len(indices) == rows.shape[0] else rows.index_select(0, upload(indices, rows))
