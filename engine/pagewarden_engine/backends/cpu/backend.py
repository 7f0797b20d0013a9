"""The back end on the C++ kernels. Importing it raises ImportError if they were not built."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple
from functools import partial
from itertools import groupby
from operator import attrgetter

import numpy as np

from pagewarden_engine.backends.cpu import _kernels
from pagewarden_engine.backends.cpu.packing import narrowest, pack, pack_gated, strips
from pagewarden_engine.backends.cpu.steps import CpuBatch, Rows, create_pool, prepare, with_replay
from pagewarden_engine.checkpoint.design import Activation, Experts
from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.model.backend import (
    AttentionSpec,
    DeltaSpec,
    Expert,
    Floats,
    LowRank,
    Matrix,
    Router,
    StepLayout,
)
from pagewarden_engine.protocol.cache import CacheSpec

_ON_REQUEST = {"avx512+amx"}  # it has never run on a processor that has it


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
        self._bfloat16_rows = bfloat16_rows

    @property
    def reproducible(self) -> bool:
        return True

    def vocabulary(
        self, embedding: Matrix, head: Matrix | None, scale: float = 1.0
    ) -> tuple[Callable[[CpuBatch], Rows], Callable[[Rows], Rows]]:
        table = pack(self.device, [embedding])
        logits = (
            _product([(table, 0, "")], embedding.shape[0])
            if head is None
            else self.linear([head], None)
        )
        return _embedding(table, embedding.shape[1], scale), logits

    def lookup(self, table: Matrix, scale: float) -> Callable[[CpuBatch], Rows]:
        return _embedding(pack(self.device, [table]), table.shape[1], scale)

    def soft_cap(self, cap: float) -> Callable[[Rows], Rows]:
        return _in_place(partial(_kernels.soft_cap, self.device, cap))

    def columns(self, rows: Rows, first: int, end: int) -> Rows:
        out = np.empty((len(rows), end - first), np.float32)
        _kernels.copy_columns(self.device, rows, first, out)
        return out

    def add(self, rows: Rows, update: Rows, scale: float = 1.0) -> Rows:
        _kernels.add(self.device, rows, update, scale)
        return rows

    def gate(self, gates: Rows, values: Rows, activation: Activation) -> Rows:
        _kernels.gate(self.device, gates, values, activation)
        return values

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
        return _in_place(partial(_kernels.norm_heads, self.device, gains.copy(), eps))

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
        gates, ups = pack_gated(self.device, gate, up)
        first = [] if ups is None else [(ups, 0, "")]
        return _product([*first, (gates, 0, activation)], gate.shape[0])

    def low_rank(
        self, updates: Sequence[LowRank], *, on_wanted: bool
    ) -> Callable[[Rows, Rows, CpuBatch], Rows]:
        packed = _kernels.create_updates(
            self.device,
            [(each.adapter, each.column, strips(each.down), strips(each.up)) for each in updates],
        )

        def adapt(rows: Rows, product: Rows, batch: CpuBatch) -> Rows:
            _kernels.adapt(packed, on_wanted, batch.step, rows, product)
            return product

        return adapt

    def mixture(
        self, router: Router, mlps: Iterable[Expert], experts: Experts, activation: Activation
    ) -> Callable[[Rows, Rows], Rows]:
        def pack_expert(expert: Expert) -> _kernels.Expert:
            biases = expert.biases
            gates, ups = pack_gated(self.device, expert.gate, expert.up, biases and biases[:2])
            return gates, ups, pack(self.device, [expert.down], bias=biases and biases[2])

        # In bfloat16, the router would meet rounded rows.
        weights = router.weights if self._bfloat16_rows else narrowest(router.weights)
        packed = _kernels.create_mixture(
            pack(self.device, [Weight(weights)], bias=router.bias),
            router.scales,
            [pack_expert(each) for each in mlps],
            experts.per_token,
            experts.renormalized,
            activation,
        )

        def mix(rows: Rows, routed: Rows) -> Rows:
            out = np.empty(rows.shape, np.float32)
            _kernels.mix(packed, rows, routed, out)
            return out

        return mix

    def delta_rule(self, spec: DeltaSpec) -> Callable[[Rows, CpuBatch], Rows]:
        kernel = partial(
            _kernels.recur,
            self.device,
            spec.layer,
            astuple(spec.rule),
            spec.convolution.T.copy(),
            spec.rates.copy(),
            spec.step_biases.copy(),
            spec.gain.copy(),
            spec.eps,
        )
        return _over_the_pool(kernel, spec.rule.value_heads * spec.rule.value_dim)

    def attention(self, spec: AttentionSpec) -> Callable[[Rows, CpuBatch], Rows]:
        kernel = partial(
            _kernels.attend,
            self.device,
            spec.layer,
            spec.heads,
            spec.kv_heads,
            spec.head_dim,
            len(spec.rotary.cos) if spec.window is None else spec.window,
            spec.scale,
            spec.score_cap or 0,
            spec.stores,
            spec.rotary.cos,
            spec.rotary.sin,
            spec.rotary.query_scales,
            None if spec.sinks is None else spec.sinks.copy(),
        )
        return _over_the_pool(kernel, spec.heads * spec.head_dim)

    def allocate_pool(self, cache: CacheSpec, pages: int) -> None:
        self._pool = create_pool(cache, pages)

    def prepare(self, layout: StepLayout) -> CpuBatch:
        if self._pool is None:
            raise RuntimeError("the pool must be allocated before the first step")
        return prepare(self._pool, layout)

    def with_replay(self, forward: Callable[[CpuBatch], Rows]) -> Callable[[CpuBatch], Rows]:
        return with_replay(self.device, forward)


def _embedding(table: _kernels.Matrix, width: int, scale: float) -> Callable[[CpuBatch], Rows]:
    def embed(batch: CpuBatch) -> Rows:
        out = np.empty((len(batch.tokens), width), np.float32)
        _kernels.embed(table, scale, batch.tokens, out)
        return out

    return embed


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


def _in_place(kernel: Callable[[Rows], None]) -> Callable[[Rows], Rows]:
    def apply(rows: Rows) -> Rows:
        kernel(rows)
        return rows

    return apply


def _over_the_pool(
    kernel: Callable[[_kernels.Step, Rows, Rows], None], width: int
) -> Callable[[Rows, CpuBatch], Rows]:
    def apply(rows: Rows, batch: CpuBatch) -> Rows:
        out = np.empty((len(rows), width), np.float32)
        kernel(batch.step, rows, out)
        return out

    return apply
