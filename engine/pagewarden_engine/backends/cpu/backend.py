"""The back end on the C++ kernels. Importing it raises ImportError if they were not built."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from pagewarden_engine.backends.cpu import _kernels
from pagewarden_engine.backends.cpu.quantization import quantize
from pagewarden_engine.checkpoint.design import Activation, Experts
from pagewarden_engine.model.backend import AttentionSpec, StepLayout
from pagewarden_engine.protocol.cache import CacheSpec

# numpy, because a token takes hundreds of operations and a tensor is slow to create.
Rows = NDArray[np.float32]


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
    """Float32 activations over packed weights and a float16 pool.

    With `int8`, every matrix is quantized as it arrives, the embedding too.
    """

    def __init__(
        self, threads: int, instruction_set: str | None = None, *, int8: bool = False
    ) -> None:
        self._int8 = int8
        self.instruction_set = instruction_sets()[0] if instruction_set is None else instruction_set
        self._device = _kernels.create_device(threads, self.instruction_set)
        self._pool: _kernels.Pool | None = None
        self._replayable = True

    @property
    def reproducible(self) -> bool:
        return True

    def vocabulary(
        self, embedding: torch.Tensor, head: torch.Tensor | None, scale: float = 1.0
    ) -> tuple[Callable[[CpuBatch], Rows], Callable[[Rows, CpuBatch], torch.Tensor]]:
        table = self._pack(embedding)
        width = embedding.shape[1]
        project = _product(table, len(embedding)) if head is None else self.linear(head, None)

        def embed(batch: CpuBatch) -> Rows:
            out = np.empty((len(batch.tokens), width), np.float32)
            _kernels.embed(table, scale, batch.tokens, out)
            return out

        def logits(rows: Rows, batch: CpuBatch) -> torch.Tensor:
            # Indexing makes a copy outside the kernels, which a replay would miss.
            wanted = rows if batch.is_lone_token else rows[batch.logit_rows]
            return torch.from_numpy(project(wanted))

        return embed, logits

    def add_norm(self, weight: torch.Tensor, eps: float) -> Callable[[Rows, Rows | None], Rows]:
        kernel = partial(_kernels.add_norm, self._device, _floats(weight).copy(), eps)

        def add_norm(residual: Rows, update: Rows | None) -> Rows:
            out = np.empty(residual.shape, np.float32)
            kernel(residual, update, out)
            return out

        return add_norm

    def head_norm(self, gains: torch.Tensor, eps: float) -> Callable[[Rows], Rows]:
        kernel = partial(_kernels.norm_heads, self._device, _floats(gains).copy(), eps)

        def head_norm(qkv: Rows) -> Rows:
            kernel(qkv)
            return qkv

        return head_norm

    def linear(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Callable[[Rows], Rows]:
        return _product(self._pack(weight, bias=bias), len(weight))

    def gated_linear(
        self, gate: torch.Tensor, up: torch.Tensor, activation: Activation = "silu"
    ) -> Callable[[Rows], Rows]:
        if gate.dtype != up.dtype:
            raise ValueError(
                f"gate and up must have the same type, not {gate.dtype} and {up.dtype}"
            )
        return _product(self._pack(gate, up=up), len(gate), gelu=activation == "gelu_tanh")

    def mixture(
        self, router: torch.Tensor, mlps: Sequence[Callable[[Rows], Rows]], experts: Experts
    ) -> Callable[[Rows], Rows]:
        self._replayable = False  # each token runs other operations
        # The router is small and decides close contests, so it is never quantized.
        packed = _kernels.pack(self._device, "float32", _floats(router), None, None)
        to_logits = _product(packed, experts.count)

        def mix(rows: Rows) -> Rows:
            picks = np.empty((len(rows), experts.per_token), np.int32)
            shares = np.empty(picks.shape, np.float32)
            _kernels.route(self._device, to_logits(rows), experts.renormalized, picks, shares)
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
            self._device,
            spec.layer,
            spec.heads,
            spec.kv_heads,
            spec.head_dim,
            len(spec.rotary.cos) if spec.window is None else spec.window,
            spec.scale,
            # Views, so that the layers go on sharing one table.
            _floats(spec.rotary.cos),
            _floats(spec.rotary.sin),
        )

        def attend(qkv: Rows, batch: CpuBatch) -> Rows:
            out = np.empty((len(qkv), width), np.float32)
            kernel(batch.spans, qkv, out)
            return out

        return attend

    def allocate_pool(self, cache: CacheSpec, pages: int) -> None:
        self._pool = _kernels.create_pool(
            cache.layers, pages, cache.page_size, cache.kv_heads, cache.head_dim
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

    def with_replay(
        self, forward: Callable[[CpuBatch], torch.Tensor]
    ) -> Callable[[CpuBatch], torch.Tensor]:
        """Records the first lone token's operations, and replays them for later ones.

        That spares hundreds of calls from Python, during which all threads but one would wait.
        The logits of a lone token last only until the next call.
        """
        if not self._replayable:
            return forward
        token = np.zeros(1, np.int32)
        logits = torch.empty(0)
        recording: _kernels.Recording | None = None

        def trace(batch: CpuBatch) -> None:
            nonlocal logits
            logits = forward(replace(batch, tokens=token))

        def run(batch: CpuBatch) -> torch.Tensor:
            nonlocal recording
            if not batch.is_lone_token:
                return forward(batch)
            token[:] = batch.tokens
            if recording is None:
                recording = _kernels.record(self._device, partial(trace, batch))
            else:
                _kernels.replay(recording, batch.spans)
            return logits

        return run

    def _pack(
        self, weight: torch.Tensor, up: torch.Tensor | None = None, bias: torch.Tensor | None = None
    ) -> _kernels.Matrix:
        biases = None if bias is None else _floats(bias)
        if self._int8:
            up_levels, up_scales = (None, None) if up is None else quantize(up)
            return _kernels.pack_int8(self._device, *quantize(weight), up_levels, up_scales, biases)
        return _kernels.pack(
            self._device,
            str(weight.dtype).removeprefix("torch."),
            _stored(weight),
            None if up is None else _stored(up),
            biases,
        )


def _product(
    matrix: _kernels.Matrix, outputs: int, *, gelu: bool = False
) -> Callable[[Rows], Rows]:
    def multiply(rows: Rows) -> Rows:
        out = np.empty((len(rows), outputs), np.float32)
        _kernels.multiply(matrix, rows, out, gelu)
        return out

    return multiply


def _floats(tensor: torch.Tensor) -> NDArray[np.float32]:
    return tensor.detach().float().contiguous().numpy()


def _stored(weight: torch.Tensor) -> NDArray[np.float32] | NDArray[np.int16]:
    """numpy has no bfloat16, so 16-bit weights travel as their bits."""
    weight = weight.detach().contiguous()
    return (weight.view(torch.int16) if weight.element_size() == 2 else weight).numpy()
