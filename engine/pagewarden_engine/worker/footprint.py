"""The memory that a worker would take, worked out with no worker and no weights loaded."""

import math
from dataclasses import dataclass

from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.decoder import check_adapters, parameter_shapes
from pagewarden_engine.model.rope import table_bytes
from pagewarden_engine.model.weights import Weights
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.messages import WorkerConfig
from pagewarden_engine.resources import free_memory
from pagewarden_engine.worker import sizing
from pagewarden_engine.worker.companions import Companions
from pagewarden_engine.worker.pool_size import GpuMemory, gpu_pool_pages


@dataclass(frozen=True, slots=True)
class Footprint:
    """Sizes are in bytes."""

    on_gpu: bool
    parameters: int
    memory: int
    weights: int
    companions: int  # the adapters and the draft model
    spare: int  # the most that a pool could have
    cache: CacheSpec
    total_pages: int


def measure(config: WorkerConfig, memory: int | None) -> Footprint:
    """On the CPU, unless the flags name a GPU. Raises the StartupError that a worker would."""
    check_adapters(config.model, config.adapters)
    parameters = sum(map(math.prod, parameter_shapes(config.model).values()))
    needs_gpu = config.attention in ("triton", "flash-attn")
    on_gpu = config.device.startswith("cuda") or needs_gpu
    if (needs_gpu and config.device == "cpu") or (on_gpu and config.attention == "cpu"):
        raise StartupError(
            f"--attention {config.attention} cannot run on --device {config.device}."
        )
    flag = sizing.flag_for_the_kernels(config)
    if on_gpu:
        if flag:
            raise StartupError(f"{flag} needs --device cpu.")
        if memory is None:
            raise StartupError("Give the GPU's free memory as --memory, such as 24GiB.")
        return _on_gpu(config, parameters, memory)
    if flag and config.attention == "reference":
        raise StartupError(f"{flag} cannot run with --attention reference.")
    return _on_cpu(config, parameters, free_memory() if memory is None else memory)


def _on_cpu(config: WorkerConfig, parameters: int, memory: int) -> Footprint:
    # Sizes depend only on whether there is a quantizer, since nothing is loaded.
    quantizer = None if config.attention == "reference" else lambda weight, target: weight
    sizes = sizing.size_for_cpu(config, memory, quantizer)
    weights, companions = sizes.weights.loaded_size, sizes.companions.loaded_size
    spare = memory - weights - companions - sizes.rope_bytes
    return Footprint(
        False, parameters, memory, weights, companions, spare, sizes.cache, sizes.total_pages
    )


def _on_gpu(config: WorkerConfig, parameters: int, memory: int) -> Footprint:
    """The pool is an upper bound, because what a step takes is known only once one has run."""
    dtype = "float16" if config.dtype == "auto" else config.dtype
    weights = Weights(config.checkpoint, dtype, widened=True).loaded_size
    companions = Companions(config, dtype).loaded_size
    attention = "triton" if config.attention == "auto" else config.attention
    page_size = config.page_size or sizing.GPU_PAGE_SIZES[attention]
    cache = config.cache(page_size, dtype, config.step_tokens or sizing.GPU_STEP_TOKENS)
    gpu = GpuMemory(memory, weights + companions + table_bytes(config.models, config.max_context))
    pages = gpu_pool_pages(config, cache, config.max_running or sizing.GPU_MAX_RUNNING, gpu)
    return Footprint(True, parameters, memory, weights, companions, gpu.spare, cache, pages)
