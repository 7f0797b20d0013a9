"""The back end on the C++ kernels. Importing it raises ImportError if they were not built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.backends.cpu import _kernels
from pagewarden_engine.backends.cpu.packing import pack
from pagewarden_engine.checkpoint.design import Activation, Experts
from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.model.backend import AttentionSpec, Floats, Matrix, StepLayout
from pagewarden_engine.protocol.cache import CacheSpec

Rows = NDArray[np.float32]

_ON_REQUEST = {"avx512+amx"}  # it has never run on a processor that has it


@dataclass(frozen=True, slots=True)
class CpuBatch:
    tokens: NDArray[np.int32]
    logit_rows: NDArray[np.int32]
    spans: _kernels.Spans

    @property
    def is_lone_token(self) -> bool:
        """Whether it is one token whose logits are wanted, as a lone stream's steps are."""
        return len(self.tokens) == 1 and self.logit_rows.tolist() == [0]


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this machine runs, best first."""
    return _kernels.instruction_sets()


class CpuBackend:
    """Float32 activations over packed weights."""

    def __init__(
        self, threads: int, instruction_set: str = "auto", *, bfloat16_rows: bool = False
    ) -> None:
        """With `bfloat16_rows`, rows are rounded to that type where the weights have it."""
        if instruction_set == "auto":
            instruction_set = next(each for each in instruction_sets() if each not in _ON_REQUEST)
        self.instruction_set = instruction_set
        self.device = _kernels.create_device(threads, instruction_set, bfloat16_rows)
        self._pool: _kernels.Pool | None = None
        self._replayable = True

    @property
    def reproducible(self) -> bool:
        return True

    def vocabulary(
        self, embedding: Matrix, head: Matrix | None, scale: float = 1.0
    ) -> tuple[Callable[[CpuBatch], Rows], Callable[[Rows], Rows]]:
        table = pack(self.device, [embedding])
        width = embedding.shape[1]
        logits = (
            _product([(table, 0, "")], embedding.shape[0])
            if head is None
            else self.linear([head], None)
        )

        def embed(batch: CpuBatch) -> Rows:
            out = np.empty((len(batch.tokens), width), np.float32)
            _kernels.embed(table, scale, batch.tokens, out)
            return out

        return embed, logits

    def wanted(self, rows: Rows, batch: CpuBatch) -> Rows:
        # Indexing makes a copy outside the kernels, which a replay would miss.
        return rows if batch.is_lone_token else rows[batch.logit_rows]

    def add_norm(self, gain: Floats, eps: float) -> Callable[[Rows, Rows | None], Rows]:
        kernel = partial(_kernels.add_norm, self.device, gain.copy(), eps)

        def add_norm(residual: Rows, update: Rows | None) -> Rows:
            out = np.empty(residual.shape, np.float32)
            kernel(residual, update, out)
            return out

        return add_norm

    def head_norm(self, gains: Floats, eps: float) -> Callable[[Rows], Rows]:
        kernel = partial(_kernels.norm_heads, self.device, gains.copy(), eps)

        def head_norm(qkv: Rows) -> Rows:
            kernel(qkv)
            return qkv

        return head_norm

    def linear(self, matrices: Sequence[Matrix], bias: Floats | None) -> Callable[[Rows], Rows]:
        products, column = [], 0
        for _, alike in groupby(matrices, attrgetter("sample.layout")):
            members = list(alike)
            end = column + sum(each.shape[0] for each in members)
            biases = None if bias is None else bias[column:end]
            products.append((pack(self.device, members, bias=biases), column, ""))
            column = end
        if bias is not None and len(bias) != column:
            raise ValueError("the bias must have one value an output")
        return _product(products, column)

    def gated_linear(
        self, gate: Matrix, up: Matrix, activation: Activation = "silu"
    ) -> Callable[[Rows], Rows]:
        if gate.sample.layout == up.sample.layout:
            return _product([(pack(self.device, [gate], up), 0, activation)], gate.shape[0])
        in_turn = [(pack(self.device, [up]), 0, ""), (pack(self.device, [gate]), 0, activation)]
        return _product(in_turn, gate.shape[0])

    def mixture(
        self, router: Floats, mlps: Sequence[Callable[[Rows], Rows]], experts: Experts
    ) -> Callable[[Rows], Rows]:
        self._replayable = False  # each token runs other operations
        to_logits = self.linear([Weight(router)], None)

        def mix(rows: Rows) -> Rows:
            picks = np.empty((len(rows), experts.per_token), np.int32)
            shares = np.empty(picks.shape, np.float32)
            _kernels.route(self.device, to_logits(rows), experts.renormalized, picks, shares)
            total = np.zeros_like(rows)
            # A row adds its experts in the order of their ids, whatever else is in the batch.
            for expert in np.unique(picks).tolist():
                members, ranks = (picks == expert).nonzero()
                total[members] += mlps[expert](rows[members]) * shares[members, ranks, None]
            return total

        return mix

    def attention(self, spec: AttentionSpec) -> Callable[[Rows, CpuBatch], Rows]:
        width = spec.heads * spec.head_dim
        kernel = partial(
            _kernels.attend,
            self.device,
            spec.layer,
            spec.heads,
            spec.kv_heads,
            spec.head_dim,
            len(spec.rotary.cos) if spec.window is None else spec.window,
            spec.scale,
            spec.rotary.cos,
            spec.rotary.sin,
        )

        def attend(qkv: Rows, batch: CpuBatch) -> Rows:
            out = np.empty((len(qkv), width), np.float32)
            kernel(batch.spans, qkv, out)
            return out

        return attend

    def allocate_pool(self, cache: CacheSpec, pages: int) -> None:
        self._pool = _kernels.create_pool(
            cache.layers,
            pages,
            cache.page_size,
            cache.kv_heads,
            cache.head_dim,
            cache.dtype == "int8",
        )

    def prepare(self, layout: StepLayout) -> CpuBatch:
        if self._pool is None:
            raise RuntimeError("the pool must be allocated before the first step")
        spans = _kernels.check_spans(
            self._pool,
            np.ascontiguousarray(layout.starts),
            np.ascontiguousarray(layout.lengths),
            np.ascontiguousarray(layout.page_tables),
        )
        return CpuBatch(np.ascontiguousarray(layout.tokens), layout.logit_rows, spans)

    def with_replay(self, forward: Callable[[CpuBatch], Rows]) -> Callable[[CpuBatch], Rows]:
        """Records the first lone token's operations, and replays them for later ones.

        That spares hundreds of calls from Python, during which all threads but one would wait.
        The logits of a lone token last only until the next call.
        """
        if not self._replayable:
            return forward
        token = np.zeros(1, np.int32)
        logits = np.empty(0, np.float32)
        recording: _kernels.Recording | None = None

        def trace(batch: CpuBatch) -> None:
            nonlocal logits
            logits = forward(replace(batch, tokens=token))

        def run(batch: CpuBatch) -> Rows:
            nonlocal recording
            if not batch.is_lone_token:
                return forward(batch)
            token[:] = batch.tokens
            if recording is None:
                recording = _kernels.record(self.device, partial(trace, batch))
            else:
                _kernels.replay(recording, batch.spans)
            return logits

        return run


def _product(
    products: Sequence[tuple[_kernels.Matrix, int, str]], outputs: int
) -> Callable[[Rows], Rows]:
    """Each is a matrix, its first column of the result, and its activation."""

    def multiply(rows: Rows) -> Rows:
        out = np.empty((len(rows), outputs), np.float32)
        for matrix, column, activation in products:
            _kernels.multiply(matrix, rows, out, column, activation)
        return out

    return multiply
