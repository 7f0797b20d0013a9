"""Finds tokens in rows that are padded to whole tiles. Ties go to the lowest id."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pagewarden_engine.sampling import tensors
from pagewarden_engine.sampling.tensors import TILE, gather_tiles, tiled, upload


def best_tokens(scores: Tensor) -> Tensor:
    """Returns [rows, 1]. A NaN counts as the highest score."""
    if tensors.can_inspect(scores):  # NumPy's argmax is vectorized, and torch's is not
        return torch.from_numpy(scores.numpy().argmax(1, keepdims=True))
    return scores.argmax(1, keepdim=True)


def random_tokens(weights: Tensor, uniforms: NDArray[np.float64]) -> Tensor:
    """Returns [rows, 1], drawn in proportion to the weights. uniforms is [rows, 2]."""
    tiles = tiled(weights)
    tile_weights = tiles.sum(2)
    if tensors.can_inspect(weights):
        return torch.from_numpy(_draw_on_host(tiles.numpy(), tile_weights.numpy(), uniforms))
    for_tile, for_token = upload(uniforms.T[:, :, None], weights)
    tile = _invert_distribution(tile_weights, for_tile)
    return _invert_distribution(gather_tiles(tiles, tile), for_token).add_(tile, alpha=TILE)


def likeliest_tokens(logprobs: Tensor, count: int) -> Tensor:
    """Returns [rows, count], likeliest first. No value may be above zero."""
    tiles = tiled(logprobs)
    # The best `count` tokens lie in the best `count` tiles.
    chosen = tiles.amax(2).argsort(dim=1, descending=True, stable=True)[:, :count]
    ids = (chosen[:, :, None] * TILE + torch.arange(TILE, device=chosen.device)).flatten(1)
    # topk leaves the order of ties open, so make every key unique. A magnitude sorts as its bits.
    keys = gather_tiles(tiles, chosen).abs_().view(torch.int32).long() << 32 | ids
    return keys.topk(count, largest=False).values & 0xFFFFFFFF


def _invert_distribution(weights: Tensor, uniform: Tensor) -> Tensor:
    mass = weights.cumsum(1, dtype=torch.float64)
    # The first index whose mass exceeds the target, which is never one of weight zero.
    index = torch.searchsorted(mass, uniform * mass[:, -1:], right=True)
    return index.clamp_(max=weights.shape[1] - 1)  # only a row with a NaN goes past the end


def _draw_on_host(
    tiles: NDArray[np.float32], tile_weights: NDArray[np.float32], uniforms: NDArray[np.float64]
) -> NDArray[np.int64]:
    """The same draw in NumPy, whose calls on such short rows cost a fraction of torch's."""

    def invert(weights: NDArray[np.float32], uniform: float) -> int:
        mass = weights.cumsum(dtype=np.float64)
        return min(int(mass.searchsorted(uniform * mass[-1], "right")), len(mass) - 1)

    tokens = np.empty((len(tiles), 1), np.int64)
    for row, (for_tile, for_token) in enumerate(uniforms.tolist()):
        tile = invert(tile_weights[row], for_tile)
        tokens[row] = tile * TILE + invert(tiles[row, tile], for_token)
    return tokens
