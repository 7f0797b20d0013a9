"""Picks the back end for a GPU: the fastest that suits the flags and passes the self-check."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, cast

import torch

from pagewarden_engine.backends.cuda.device import Gpu, first_line
from pagewarden_engine.backends.cuda.self_check import find_mismatch
from pagewarden_engine.backends.cuda.support import Attention, unsupported_reason
from pagewarden_engine.backends.reference import ReferenceBackend
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.backend import Backend
from pagewarden_engine.protocol.messages import WorkerConfig
from pagewarden_engine.worker.sizing import GPU_PAGE_SIZES


@dataclass(frozen=True, slots=True)
class Chosen:
    backend: Backend[Any, Any]
    attention: str
    page_size: int
    warnings: tuple[str, ...]


def compute_type(config: WorkerConfig, gpu: Gpu) -> str:
    """The type of the weights, the activations and the pool. auto is always 16 bits."""
    if config.dtype != "auto":
        return config.dtype
    has_bfloat16 = gpu.capability >= (8, 0)
    return "bfloat16" if has_bfloat16 and config.model.dtype != "float16" else "float16"


def choose_backend(config: WorkerConfig, gpu: Gpu, dtype: torch.dtype) -> Chosen:
    """Only auto falls back. A back end that the flag names either works or raises StartupError."""
    candidates = [config.attention]
    if config.attention == "auto":
        candidates = ["flash-attn", "triton"] if find_spec("flash_attn") else ["triton"]

    warnings: list[str] = []
    for attention in candidates:
        if attention == "reference":
            break
        page_size = config.page_size or GPU_PAGE_SIZES[attention]
        outcome = _try_backend(config, gpu, dtype, cast(Attention, attention), page_size)
        if not isinstance(outcome, str):
            return Chosen(outcome, attention, page_size, tuple(warnings))
        if config.attention != "auto":
            raise StartupError(f"--attention {attention}: {outcome.rstrip('.')}.")
        warnings.append(f"Not using {attention}: {outcome.rstrip('.')}.")

    if warnings:
        warnings.append("Running many times slower, on the reference back end.")
    page_size = config.page_size or GPU_PAGE_SIZES["reference"]
    return Chosen(ReferenceBackend(gpu.device, dtype), "reference", page_size, tuple(warnings))


def _try_backend(
    config: WorkerConfig, gpu: Gpu, dtype: torch.dtype, attention: Attention, page_size: int
) -> Backend[Any, Any] | str:
    """Returns a fresh back end, or why there is none."""
    models = config.models
    for model in models:
        for _, head_dim in sorted({model.heads_of(layer) for layer in model.design.layers}):
            if reason := unsupported_reason(
                attention, dtype, page_size, head_dim, gpu.capability, sinks=model.design.sinks
            ):
                return reason
    try:
        # Imported here, because torch comes without Triton on some platforms.
        from pagewarden_engine.backends.cuda.backend import CudaBackend

        for model in models:
            trial = CudaBackend(gpu.device, dtype, attention)
            adapted = bool(config.adapters) and model is config.model
            if mismatch := find_mismatch(
                gpu, trial, model, dtype, page_size, config.max_context, adapted=adapted
            ):
                return f"it failed the self-check: {mismatch}"
        return CudaBackend(gpu.device, dtype, attention)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and extensions raise all kinds
        cause = f"{type(error).__name__}: {first_line(error)}"
    try:
        gpu.wait()
    except RuntimeError:
        # Nothing more can run in this process, not even the next candidate.
        raise StartupError(
            f"--attention {config.attention}: {attention} crashed the GPU in the self-check "
            f"({cause}). Name another back end."
        ) from None
    return f"it failed the self-check with {cause}"
