"""The pool on the device: one run of pages, of which each layer has a strided view."""

from typing import NamedTuple

import torch
from torch import Tensor

from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.cache_layout import Keys


class PagedKeys(NamedTuple):
    """One layer's part of every page. Only the first axis has gaps."""

    keys: Tensor  # [pages, page size, KV heads, head dim]
    values: Tensor
    table: int  # which of a batch's page tables names its pages


class Pool:
    def __init__(self, cache: CacheSpec, pages: int, device: torch.device) -> None:
        self.layout = cache.layout
        whole = torch.zeros((pages, cache.page_bytes), dtype=torch.uint8, device=device)
        self.floats = whole.view(torch.float32)  # as recurrent states read it
        self.layers: dict[int, PagedKeys] = {}
        for index, (table, offset) in self.layout.places.items():
            layer = cache.layers[index]
            assert isinstance(layer, Keys)
            end = offset + cache.page_size * layer.token_bytes(cache.dtype)
            own = whole[:, offset:end].view(getattr(torch, cache.dtype))
            shape = 2, cache.page_size, layer.kv_heads, layer.head_dim
            keys, values = torch.unflatten(own, 1, shape).unbind(1)
            self.layers[index] = PagedKeys(keys, values, table)

    def fill_with_nan(self) -> None:
        """In every type, for a check that no kernel reads what it should not."""
        self.floats.view(torch.int32).fill_(-1)


class Spare(NamedTuple):
    """Pages past the ledger's, where a graph's padding and the rehearsal write."""

    keys: int
    states: int  # not the same page, since a state's bytes may be NaN when read as keys

    @classmethod
    def after(cls, total_pages: int, cache: CacheSpec) -> "Spare":
        return cls(total_pages, total_pages + bool(cache.state_pages))

    @property
    def pool_pages(self) -> int:
        """How many the pool must have, with these."""
        return self.states + 1
