"""What a worker settles before it loads a weight. `pagewarden inspect` settles it the same way."""

from collections.abc import Callable
from dataclasses import dataclass

from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.model.rope import table_bytes
from pagewarden_engine.model.weights import Weights
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.messages import WorkerConfig
from pagewarden_engine.worker.companions import Companions
from pagewarden_engine.worker.pool_size import cpu_pool_pages

PAGE_SIZE = 16
MAX_RUNNING = 64
STEP_TOKENS = 256

GPU_PAGE_SIZES = {"flash-attn": 256, "triton": 16, "reference": 16}
GPU_MAX_RUNNING = 256
GPU_STEP_TOKENS = 2048

_FOR_THE_KERNELS = {
    "quantize": "none",
    "cache_dtype": "auto",
    "activations": "float32",
    "instruction_set": "auto",
}


@dataclass(frozen=True, slots=True)
class CpuSizes:
    weights: Weights
    companions: Companions
    cache: CacheSpec
    max_running: int
    total_pages: int
    positions: int
    rope_bytes: int


def size_for_cpu(
    config: WorkerConfig,
    free: int,
    quantizer: Callable[[Weight, str], Weight] | None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> CpuSizes:
    """With no quantizer, the back end takes only floats. Raises StartupError."""
    cache_dtype = "float16" if config.cache_dtype == "auto" else config.cache_dtype
    page_size, step_tokens = config.page_size or PAGE_SIZE, config.step_tokens or STEP_TOKENS
    cache = config.cache(page_size, cache_dtype, step_tokens)
    max_running = config.max_running or MAX_RUNNING
    weights = Weights(
        config.checkpoint,
        config.dtype,
        on_progress,
        config.quantize,
        quantizer,
        widened=not quantizer,
    )
    companions = Companions(config, config.dtype, quantizer)
    free -= companions.loaded_size
    # RoPE's tables have a row for each position, and no sequence can outgrow the pool.
    most_pages = cpu_pool_pages(config, cache, max_running, free, weights)
    positions = cache.longest_sequence(most_pages, config.max_context)
    tables = table_bytes(config.models, positions)
    pages = cpu_pool_pages(config, cache, max_running, free - tables, weights)
    return CpuSizes(weights, companions, cache, max_running, pages, positions, tables)


def flag_for_the_kernels(config: WorkerConfig) -> str | None:
    """The first flag that is set and that only the CPU kernels can honour."""
    for name, unset in _FOR_THE_KERNELS.items():
        if (value := getattr(config, name)) != unset:
            return f"--{name.replace('_', '-')} {value}"
    return None
