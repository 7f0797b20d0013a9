"""The reference back end's pool: one run of pages, which keys and states share."""

import torch
from torch import Tensor

from pagewarden_engine.checkpoint.design import DeltaRule
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.cache_layout import TILE_WIDTH, Keys, history_tiles, matrix_tiles


class ReferencePool:
    """Its keys have a type of its own. If that is wider than the cache's, so is every page."""

    def __init__(
        self, cache: CacheSpec, pages: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.cache = cache
        self._stretch = max(dtype.itemsize // getattr(torch, cache.dtype).itemsize, 1)
        width = cache.page_bytes * self._stretch // dtype.itemsize
        self.pages = torch.empty((pages, width), dtype=dtype, device=device)

    def keys_and_values(self, layer: int) -> tuple[Tensor, Tensor]:
        """Views, each [pages, page_size, kv_heads, head_dim]."""
        kept = self.cache.layers[layer]
        assert isinstance(kept, Keys)
        shape = torch.Size((2, self.cache.page_size, kept.kv_heads, kept.head_dim))
        first = self.cache.layout.places[layer].offset * self._stretch // self.pages.itemsize
        both = torch.unflatten(self.pages[:, first : first + shape.numel()], 1, shape)
        return both[:, 0], both[:, 1]

    def read_state(self, layer: int, pages: Tensor) -> Tensor:
        """A copy of the floats of the layer's tiles, in a row."""
        tiles, index = self._tiles(layer, pages)
        return tiles[index].flatten()

    def write_state(self, layer: int, pages: Tensor, floats: Tensor) -> None:
        tiles, index = self._tiles(layer, pages)
        padded = floats.new_zeros((len(index[0]), tiles.shape[2]))
        padded.view(-1)[: len(floats)] = floats
        tiles[index] = padded

    def _tiles(self, layer: int, pages: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """A view of every page as tiles, and the index of the layer's own in these pages."""
        rule, layout = self.cache.layers[layer], self.cache.layout
        assert isinstance(rule, DeltaRule)
        each, floats = layout.tiles_per_page, layout.tile_bytes // 4
        tiles = torch.unflatten(self.pages.view(torch.float32)[:, : each * floats], 1, (each, -1))
        own = torch.arange(matrix_tiles(rule) + history_tiles(rule), device=pages.device)
        own += layout.first_tiles[layer]
        return tiles[:, :, : rule.key_dim * TILE_WIDTH], (pages[own // each], own % each)
