"""Every operation in plain torch and float32: slow, and the standard for the other back ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from pagewarden_engine.backends.mixture import mix
from pagewarden_engine.backends.tensors import to_tensor
from pagewarden_engine.checkpoint.design import Activation, Experts
from pagewarden_engine.model.backend import AttentionSpec, Floats, Matrix, StepLayout
from pagewarden_engine.protocol.cache import CacheSpec

_QUERY_TILE = 128  # queries attended at once, which bounds the scores' memory
_WEIGHT_TILE = 4096  # a matrix's rows widened to float32 at once


@dataclass(frozen=True, slots=True)
class _Span:
    rows: slice  # of the batch's tokens
    slots: Tensor  # [start + length], where each position of its sequence is in the pool


@dataclass(frozen=True, slots=True)
class ReferenceBatch:
    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    slots: Tensor  # [tokens]
    spans: list[_Span]
    logit_rows: Tensor  # [outputs]


class ReferenceBackend:
    """A Backend whose rows are float32 tensors. Weights stay in the type they arrive in."""

    def __init__(
        self, device: str | torch.device = "cpu", pool_dtype: torch.dtype = torch.float16
    ) -> None:
        self._device = torch.device(device)
        self._pool_dtype = pool_dtype

    @property
    def reproducible(self) -> bool:
        return False  # torch picks a matmul's order of summation by its shape

    def vocabulary(
        self, embedding: Matrix, head: Matrix | None, scale: float = 1.0
    ) -> tuple[Callable[[ReferenceBatch], Tensor], Callable[[Tensor], Tensor]]:
        table = self._own(embedding)
        output = table if head is None else self._own(head)

        def embed(batch: ReferenceBatch) -> Tensor:
            return table[batch.tokens].float() * scale

        return embed, lambda rows: _project(rows, output)

    def wanted(self, rows: Tensor, batch: ReferenceBatch) -> Tensor:
        return rows[batch.logit_rows]

    def add_norm(self, gain: Floats, eps: float) -> Callable[[Tensor, Tensor | None], Tensor]:
        gains = self._floats(gain)

        def apply(residual: Tensor, update: Tensor | None) -> Tensor:
            if update is not None:
                residual += update
            return _normalize(residual, eps) * gains

        return apply

    def head_norm(self, gains: Floats, eps: float) -> Callable[[Tensor], Tensor]:
        gain = self._floats(gains)

        def apply(qkv: Tensor) -> Tensor:
            heads = torch.unflatten(qkv[:, : gain.numel()], 1, gain.shape)
            heads.copy_(_normalize(heads, eps) * gain)
            return qkv

        return apply

    def linear(self, matrices: Sequence[Matrix], bias: Floats | None) -> Callable[[Tensor], Tensor]:
        matrix = self._own(*matrices)
        if bias is None:
            return lambda rows: _project(rows, matrix)
        offset = self._floats(bias)
        return lambda rows: _project(rows, matrix) + offset

    def gated_linear(
        self, gate: Matrix, up: Matrix, activation: Activation = "silu"
    ) -> Callable[[Tensor], Tensor]:
        to_gate, to_up = self.linear([gate], None), self.linear([up], None)
        if activation == "gelu_tanh":
            return lambda rows: functional.gelu(to_gate(rows), approximate="tanh") * to_up(rows)
        return lambda rows: functional.silu(to_gate(rows)) * to_up(rows)

    def mixture(
        self, router: Floats, mlps: Sequence[Callable[[Tensor], Tensor]], experts: Experts
    ) -> Callable[[Tensor], Tensor]:
        return partial(mix, self._floats(router), mlps, experts)

    def attention(self, spec: AttentionSpec) -> Callable[[Tensor, ReferenceBatch], Tensor]:
        def apply(qkv: Tensor, batch: ReferenceBatch) -> Tensor:
            heads = torch.unflatten(qkv, 1, (-1, spec.head_dim))
            queries, keys, values = torch.split(
                heads, [spec.heads, spec.kv_heads, spec.kv_heads], dim=1
            )
            positions = batch.positions.cpu().numpy()
            cos = self._floats(spec.rotary.cos[positions, None])  # [tokens, 1, head_dim / 2]
            sin = self._floats(spec.rotary.sin[positions, None])
            queries, keys = _rotate(queries, cos, sin), _rotate(keys, cos, sin)

            key_pool, value_pool = self._pool[spec.layer]
            # A weight of zero cannot hide a NaN from earlier tokens, so its key carries it instead.
            values = values.to(self._pool_dtype)
            finite = values.isfinite()
            key_pool[batch.slots] = keys.where(finite, torch.nan).to(self._pool_dtype)
            value_pool[batch.slots] = values.where(finite, 0)

            attended = [
                _attend(queries[span.rows], key_pool[span.slots], value_pool[span.slots], spec)
                for span in batch.spans
            ]
            return torch.cat(attended).flatten(1)

        return apply

    def allocate_pool(self, cache: CacheSpec, pages: int) -> None:
        self._page_size = cache.page_size
        self._pool = torch.empty(
            (cache.layers, 2, pages * cache.page_size, cache.kv_heads, cache.head_dim),
            dtype=self._pool_dtype,
            device=self._device,
        )

    def prepare(self, layout: StepLayout) -> ReferenceBatch:
        size = self._page_size
        tables = torch.tensor(layout.page_tables, dtype=torch.int64, device=self._device)
        spans, new_positions, new_slots = [], [], []
        row = 0
        for start, length, table in zip(
            layout.starts.tolist(), layout.lengths.tolist(), tables, strict=True
        ):
            positions = torch.arange(start + length, device=self._device)
            slots = table[positions // size] * size + positions % size
            spans.append(_Span(slice(row, row + length), slots))
            new_positions.append(positions[start:])
            new_slots.append(slots[start:])
            row += length
        return ReferenceBatch(
            tokens=torch.tensor(layout.tokens, dtype=torch.int64, device=self._device),
            positions=torch.cat(new_positions),
            slots=torch.cat(new_slots),
            spans=spans,
            logit_rows=torch.tensor(layout.logit_rows, dtype=torch.int64, device=self._device),
        )

    def _own(self, *matrices: Matrix) -> Tensor:
        return to_tensor(matrices, self._device)

    def _floats(self, values: Floats) -> Tensor:
        return torch.tensor(values, device=self._device)


def _normalize(rows: Tensor, eps: float) -> Tensor:
    return rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)


def _project(rows: Tensor, matrix: Tensor) -> Tensor:
    return torch.cat([rows @ tile.float().T for tile in torch.split(matrix, _WEIGHT_TILE)], dim=1)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _attend(queries: Tensor, keys: Tensor, values: Tensor, spec: AttentionSpec) -> Tensor:
    """Causal attention for a sequence's last positions. Each is [positions, heads, head_dim]."""
    keys, values = keys.float(), values.float()
    grouped = torch.unflatten(queries, 1, (keys.shape[1], -1))  # heads as [kv_heads, group]
    key_positions = torch.arange(len(keys), device=keys.device)
    query_positions = key_positions[-len(queries) :]
    attended = []
    for first in range(0, len(queries), _QUERY_TILE):
        tile = slice(first, first + _QUERY_TILE)
        scores = torch.einsum("qhgd,khd->hgqk", grouped[tile], keys) * spec.scale
        ages = query_positions[tile, None] - key_positions
        scores.masked_fill_((ages < 0) | (ages >= (spec.window or len(keys))), -torch.inf)
        attended.append(torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values))
    return torch.cat(attended).flatten(1, 2)
