"""Finds tokens in rows that are padded to whole tiles. Ties go to the lowest id."""

import torch
from torch import Tensor

from pagewarden_engine.sampling.tensors import TILE, gather_tiles, tiled


def best_tokens(scores: Tensor, tile_peaks: Tensor) -> Tensor:
    """Returns [rows, 1]. tile_peaks is each tile's highest score, [rows, tiles]."""
    tile = tile_peaks.argmax(1, keepdim=True)
    return gather_tiles(tiled(scores), tile).argmax(1, keepdim=True).add_(tile, alpha=TILE)


def random_tokens(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Returns [rows, 1], drawn in proportion to the weights. uniforms is float64 [rows, 2]."""
    tiles = tiled(weights)
    tile = _invert_distribution(tiles.sum(2), uniforms[:, :1])
    return _invert_distribution(gather_tiles(tiles, tile), uniforms[:, 1:]).add_(tile, alpha=TILE)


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
