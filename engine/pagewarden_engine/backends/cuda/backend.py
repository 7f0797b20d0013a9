"""The operations on an NVIDIA GPU: cuBLAS matmuls, fused Triton kernels, and paged attention.

Only a mixture of experts waits for the device. A CUDA graph can capture a step of any other model.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from pagewarden_engine.backends.cuda import triton_attention
from pagewarden_engine.backends.cuda.batch import CudaBatch, make_batch
from pagewarden_engine.backends.cuda.kernels.delta import DeltaLayer
from pagewarden_engine.backends.cuda.kernels.low_rank import StackedUpdates
from pagewarden_engine.backends.cuda.kernels.rope import Angles, rotate_and_store
from pagewarden_engine.backends.cuda.kernels.rows import add_norm, gate_values
from pagewarden_engine.backends.cuda.pool import Pool
from pagewarden_engine.backends.cuda.support import Attention
from pagewarden_engine.backends.mixture import plain_mixture
from pagewarden_engine.backends.tensors import to_tensor
from pagewarden_engine.checkpoint.design import Activation, Experts
from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.model.backend import (
    AttentionSpec,
    DeltaSpec,
    Expert,
    Floats,
    LowRank,
    Matrix,
    Rotary,
    Router,
    StepLayout,
)
from pagewarden_engine.protocol.cache import CacheSpec


class CudaBackend:
    """A Backend whose rows and weights are contiguous tensors of one type on one device.

    Triton launches on torch's current device, so the caller makes this device the current one.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, attention: Attention) -> None:
        self._device = device
        self._dtype = dtype
        self._attend = triton_attention.attend
        if attention == "flash-attn":
            from pagewarden_engine.backends.cuda import flash_attention  # an optional package

            self._attend = flash_attention.attend
        # By the id of the host's table, which is kept so that the id stays its own.
        self._rotaries: dict[int, tuple[Rotary, Angles]] = {}
        self._pool: Pool | None = None

    @property
    def reproducible(self) -> bool:
        return False  # cuBLAS and the split of a decode's keys both depend on the batch

    def vocabulary(
        self, embedding: Matrix, head: Matrix | None, scale: float = 1.0
    ) -> tuple[Callable[[CudaBatch], Tensor], Callable[[Tensor], Tensor]]:
        table = self._own(embedding)
        output = (table if head is None else self._own(head)).T

        def logits(rows: Tensor) -> Tensor:
            if rows.is_cuda and len(rows) > 0:
                # Rounding to bfloat16 would move a logit of 20 by up to 0.06.
                return torch.mm(rows, output, out_dtype=torch.float32)
            return torch.mm(rows, output).float()

        return _rows_of(table, scale), logits

    def lookup(self, table: Matrix, scale: float) -> Callable[[CudaBatch], Tensor]:
        return _rows_of(self._own(table), scale)

    def soft_cap(self, cap: float) -> Callable[[Tensor], Tensor]:
        return lambda logits: logits.div_(cap).tanh_().mul_(cap)

    def columns(self, rows: Tensor, first: int, end: int) -> Tensor:
        return rows[:, first:end].clone(memory_format=torch.contiguous_format)

    def add(self, rows: Tensor, update: Tensor, scale: float = 1.0) -> Tensor:
        return rows.add_(update) if scale == 1 else rows.add_(update).mul_(scale)

    def gate(self, gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
        return gate_values(gates, values, activation)

    def wanted(self, rows: Tensor, batch: CudaBatch) -> Tensor:
        return rows.index_select(0, batch.logit_rows)

    def add_norm(self, gain: Floats, eps: float) -> Callable[[Tensor, Tensor | None], Tensor]:
        gains = self._floats(gain)
        return lambda residual, update: add_norm(residual, update, gains, eps)

    def head_norm(self, gains: Floats, eps: float) -> Callable[[Tensor], Tensor]:
        gain = self._floats(gains)

        def apply(qkv: Tensor) -> Tensor:
            heads = torch.unflatten(qkv[:, : gain.numel()], 1, gain.shape)
            heads.copy_(functional.rms_norm(heads.float(), [gain.shape[1]], eps=eps) * gain)
            return qkv

        return apply

    def linear(self, matrices: Sequence[Matrix], bias: Floats | None) -> Callable[[Tensor], Tensor]:
        matrix = self._own(*matrices)
        offset = None if bias is None else self._own(Weight(bias))
        return lambda rows: functional.linear(rows, matrix, offset)

    def gated_linear(
        self, gate: Matrix, up: Matrix, activation: Activation = "silu"
    ) -> Callable[[Tensor], Tensor]:
        matrix = self._own(gate, up)

        def apply(rows: Tensor) -> Tensor:
            gates, values = functional.linear(rows, matrix).chunk(2, dim=1)
            return gate_values(gates, values, activation)

        return apply

    def low_rank(
        self, updates: Sequence[LowRank], *, on_wanted: bool
    ) -> Callable[[Tensor, Tensor, CudaBatch], Tensor]:
        by_outputs: dict[tuple[int, int], list[LowRank]] = {}
        for update in updates:
            by_outputs.setdefault((update.column, len(update.up)), []).append(update)
        stacks = [StackedUpdates(each, self._device, self._dtype) for each in by_outputs.values()]

        def apply(rows: Tensor, product: Tensor, batch: CudaBatch) -> Tensor:
            if len(batch.adapters):
                adapters = self.wanted(batch.adapters, batch) if on_wanted else batch.adapters
                for stack in stacks:
                    stack.add_to(product, rows, adapters)
            return product

        return apply

    def mixture(
        self, router: Router, mlps: Iterable[Expert], experts: Experts, activation: Activation
    ) -> Callable[[Tensor, Tensor], Tensor]:
        return plain_mixture(self, self._device, router, mlps, experts, activation)

    def delta_rule(self, spec: DeltaSpec) -> Callable[[Tensor, CudaBatch], Tensor]:
        layer = DeltaLayer(spec, self._device)
        return lambda rows, batch: layer.apply(rows, batch, self.pool)

    def attention(self, spec: AttentionSpec) -> Callable[[Tensor, CudaBatch], Tensor]:
        angles = self._shared_angles(spec.rotary)
        sinks = None if spec.sinks is None else self._floats(spec.sinks)

        def apply(qkv: Tensor, batch: CudaBatch) -> Tensor:
            paged = self.pool.layers[spec.layer]
            rotate_and_store(qkv, paged, batch, spec, angles)
            return self._attend(qkv, paged, batch, spec, sinks)

        return apply

    def allocate_pool(self, cache: CacheSpec, pages: int) -> None:
        """Replaces any earlier pool. Graphs that were captured over it must not be replayed."""
        assert getattr(torch, cache.dtype) == self._dtype
        self._pool = None
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # or the old pool stays reserved beside the new one
        self._pool = Pool(cache, pages, self._device)

    @property
    def pool(self) -> Pool:
        assert self._pool
        return self._pool

    def prepare(self, layout: StepLayout) -> CudaBatch:
        return make_batch(layout, self._device)

    def _own(self, *matrices: Matrix) -> Tensor:
        return to_tensor(matrices, self._device, self._dtype)

    def _floats(self, values: Floats) -> Tensor:
        return torch.tensor(values, device=self._device).contiguous()

    def _shared_angles(self, rotary: Rotary) -> Angles:
        if id(rotary) not in self._rotaries:
            scales = None if rotary.query_scales is None else self._floats(rotary.query_scales)
            angles = Angles(self._floats(rotary.cos), self._floats(rotary.sin), scales)
            self._rotaries[id(rotary)] = rotary, angles
        return self._rotaries[id(rotary)][1]


def _rows_of(table: Tensor, scale: float) -> Callable[[CudaBatch], Tensor]:
    def look_up(batch: CudaBatch) -> Tensor:
        rows = table.index_select(0, batch.tokens)
        return rows if scale == 1 else rows.mul_(scale)

    return look_up
