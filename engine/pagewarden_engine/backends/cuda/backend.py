"""The operations on an NVIDIA GPU: cuBLAS matmuls, fused Triton kernels, and paged attention.

Only a mixture of experts waits for the device. A CUDA graph can capture a step of any other model.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from pagewarden_engine.backends.cuda import triton_attention
from pagewarden_engine.backends.cuda.batch import CudaBatch, make_batch
from pagewarden_engine.backends.cuda.kernels.rope import rotate_and_store
from pagewarden_engine.backends.cuda.kernels.rows import add_norm, silu_gate
from pagewarden_engine.backends.mixture import mix
from pagewarden_engine.backends.tensors import to_tensor
from pagewarden_engine.checkpoint.design import Activation, Experts
from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.model.backend import AttentionSpec, Floats, Matrix, Rotary, StepLayout
from pagewarden_engine.protocol.cache import CacheSpec

Attention = Literal["triton", "flash-attn"]


def unsupported_reason(
    attention: Attention,
    dtype: torch.dtype,
    page_size: int,
    head_dim: int,
    capability: tuple[int, int] | None,
) -> str | None:
    """Why this attention cannot run, or None. Triton's interpreter has a capability of None."""
    name = f"{attention} attention"
    if capability is not None and capability < (8, 0):
        major, minor = capability
        return f"{name} needs a GPU of compute capability 8.0 or newer, not {major}.{minor}"
    interpreted = capability is None and attention == "triton"
    usable = (torch.float32 if interpreted else torch.bfloat16, torch.float16)
    if dtype not in usable:
        first, second, given = (str(each).removeprefix("torch.") for each in (*usable, dtype))
        return f"{name} needs {first} or {second}, not {given}"
    dim_step, page_step = (8, 256) if attention == "flash-attn" else (2, 16)
    if head_dim > 256 or head_dim % dim_step:
        return (
            f"{name} needs a head size that is a multiple of {dim_step} up to 256, not {head_dim}"
        )
    if attention == "flash-attn" and (reason := _flash_import_failure()):
        return reason
    if page_size % page_step:
        return f"{name} needs a page size that is a multiple of {page_step}, not {page_size}"
    return None


def _flash_import_failure() -> str | None:
    try:
        importlib.import_module("pagewarden_engine.backends.cuda.flash_attention")
    except Exception as error:  # a build for another torch fails to import in many ways
        if isinstance(error, ModuleNotFoundError) and error.name == "flash_attn":
            return 'flash-attn is not installed: install ".[flash-build]", then ".[flash]"'
        return f"flash-attn is installed but does not load: {' '.join(str(error).split())}"
    return None


def _gelu_gate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return (functional.gelu(gate, approximate="tanh") * up).contiguous()


class CudaBackend:
    """A Backend whose rows, weights and pool are contiguous tensors of one type on one device.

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
        self._rotaries: dict[int, tuple[Rotary, Tensor, Tensor]] = {}
        # Each layer's keys and values, [pages, page size, KV heads, head dim].
        self._pool: list[tuple[Tensor, Tensor]] = []

    @property
    def reproducible(self) -> bool:
        return False  # cuBLAS and the split of a decode's keys both depend on the batch

    def vocabulary(
        self, embedding: Matrix, head: Matrix | None, scale: float = 1.0
    ) -> tuple[Callable[[CudaBatch], Tensor], Callable[[Tensor], Tensor]]:
        table = self._own(embedding)
        output = (table if head is None else self._own(head)).T

        def embed(batch: CudaBatch) -> Tensor:
            rows = table.index_select(0, batch.tokens)
            return rows if scale == 1 else rows.mul_(scale)

        def logits(rows: Tensor) -> Tensor:
            if rows.is_cuda and len(rows) > 0:
                # Rounding to bfloat16 would move a logit of 20 by up to 0.06.
                return torch.mm(rows, output, out_dtype=torch.float32)
            return torch.mm(rows, output).float()

        return embed, logits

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
        combine = _gelu_gate if activation == "gelu_tanh" else silu_gate
        return lambda rows: combine(functional.linear(rows, matrix))

    def mixture(
        self, router: Floats, mlps: Sequence[Callable[[Tensor], Tensor]], experts: Experts
    ) -> Callable[[Tensor], Tensor]:
        return partial(mix, self._floats(router), mlps, experts)

    def attention(self, spec: AttentionSpec) -> Callable[[Tensor, CudaBatch], Tensor]:
        cos, sin = self._shared_rotary(spec.rotary)

        def apply(qkv: Tensor, batch: CudaBatch) -> Tensor:
            key_pool, value_pool = self._pool[spec.layer]
            rotate_and_store(qkv, key_pool, value_pool, batch, spec, cos, sin)
            return self._attend(qkv, key_pool, value_pool, batch, spec)

        return apply

    def allocate_pool(self, cache: CacheSpec, pages: int) -> None:
        """Replaces any earlier pool. Graphs that were captured over it must not be replayed."""
        self._pool = []
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # or the old pool stays reserved beside the new one
        pool = torch.zeros(
            (cache.layers, 2, pages, cache.page_size, cache.kv_heads, cache.head_dim),
            dtype=self._dtype,
            device=self._device,
        )
        self._pool = [(keys, values) for keys, values in pool]
        self._page_size = cache.page_size

    def prepare(self, layout: StepLayout) -> CudaBatch:
        return make_batch(layout, self._page_size, self._device)

    def _own(self, *matrices: Matrix) -> Tensor:
        return to_tensor(matrices, self._device, self._dtype)

    def _floats(self, values: Floats) -> Tensor:
        return torch.tensor(values, device=self._device)

    def _shared_rotary(self, rotary: Rotary) -> tuple[Tensor, Tensor]:
        if id(rotary) not in self._rotaries:
            self._rotaries[id(rotary)] = rotary, self._floats(rotary.cos), self._floats(rotary.sin)
        return self._rotaries[id(rotary)][1:]
