"""Puts a GPU worker together. The pool gets the memory that a measured worst step leaves."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from pagewarden_engine.backends.cuda.choice import Chosen, choose_backend, compute_type
from pagewarden_engine.backends.cuda.device import CaptureError, Gpu
from pagewarden_engine.backends.cuda.graphs import DecodeGraphs, GraphShape, bucket_sizes
from pagewarden_engine.backends.cuda.rehearsal import StepLimits, rehearse
from pagewarden_engine.backends.torch_chooser import TorchChooser
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.backend import StepLayout
from pagewarden_engine.model.decoder import Decoder, load_decoder, parameter_shapes
from pagewarden_engine.model.weights import Weights
from pagewarden_engine.protocol.messages import Ready, Tokens, WorkerConfig
from pagewarden_engine.worker.pool_size import GpuMemory, gpu_pool_pages
from pagewarden_engine.worker.runner import Runner, make_sampler

MAX_RUNNING = 256
STEP_TOKENS = 2048


def assemble_on_gpu(
    config: WorkerConfig,
    tokens: Callable[[], Tokens],
    gpu: Gpu,
    on_progress: Callable[[int, int], None],
) -> tuple[Runner[torch.Tensor], Ready]:
    assert config.threads
    torch.set_num_threads(config.threads)
    dtype = compute_type(config, gpu)
    parameters = sum(math.prod(shape) for shape in parameter_shapes(config.model).values())
    memory = GpuMemory(gpu.free_memory(), weights=parameters * getattr(torch, dtype).itemsize)
    memory.check_fits()
    try:
        return _assemble(config, tokens, gpu, dtype, memory, config.threads, on_progress)
    except torch.OutOfMemoryError:
        raise StartupError(
            f"--model: of the GPU's {memory.free / 2**20:,.0f} MiB free, the weights take "
            f"{memory.weights / 2**20:,.0f} MiB, and the largest step does not fit in the rest. "
            "Lower --max-running, --step-tokens or --max-context."
        ) from None


def _assemble(
    config: WorkerConfig,
    tokens: Callable[[], Tokens],
    gpu: Gpu,
    dtype_name: str,
    memory: GpuMemory,
    threads: int,
    on_progress: Callable[[int, int], None],
) -> tuple[Runner[torch.Tensor], Ready]:
    dtype: torch.dtype = getattr(torch, dtype_name)
    chosen = choose_backend(config, gpu, dtype)
    limits = StepLimits(
        config.max_running or MAX_RUNNING,
        config.step_tokens or STEP_TOKENS,
        config.max_context,
        config.scoring_rows,
        config.cache(chosen.page_size, dtype_name, config.step_tokens or STEP_TOKENS),
    )

    def pages_within(memory: GpuMemory) -> int:
        return gpu_pool_pages(config, limits.cache, limits.max_running, memory)

    pages_within(memory)  # a pool that cannot fit is refused before the wait for the weights
    weights = Weights(config.checkpoint, dtype_name, on_progress, widened=True)
    decoder = load_decoder(config.model, weights, chosen.backend, config.max_context)

    # The allocator strands some memory between small tensors, such as experts.
    memory = GpuMemory(memory.free, max(memory.weights, memory.free - gpu.free_memory()))

    trial, _ = _build_runner(config, tokens(), gpu, chosen, decoder, limits, total_pages=0)
    least_free = gpu.least_free_memory(partial(rehearse, trial, limits, spare_page=0))
    step = max(memory.free - memory.weights - least_free, 0)
    total_pages = pages_within(GpuMemory(memory.free, memory.weights, step))

    # Graphs hold the pool's address, so the trial's go, and the real pool gets its own.
    del trial
    gpu.free_memory()
    runner, no_graphs = _build_runner(config, tokens(), gpu, chosen, decoder, limits, total_pages)
    rehearse(runner, limits, spare_page=total_pages)

    has_graphs = chosen.attention != "reference" and not no_graphs
    return runner, Ready(
        device=str(gpu.device),
        attention=chosen.attention,
        kernels=f"{gpu.name}, {dtype_name}, {'CUDA graphs' if has_graphs else 'no graphs'}",
        reproducible=chosen.backend.reproducible,
        threads=threads,
        cache=limits.cache,
        total_pages=total_pages,
        max_running=limits.max_running,
        step_tokens=limits.step_tokens,
        steps_in_flight=2,
        weight_format=weights.format,
        weights_digest=weights.digest,
        warnings=chosen.warnings + no_graphs,
    )


def _build_runner(
    config: WorkerConfig,
    tokens: Tokens,
    gpu: Gpu,
    chosen: Chosen,
    decoder: Decoder[torch.Tensor, Any],
    limits: StepLimits,
    total_pages: int,
) -> tuple[Runner[torch.Tensor], tuple[str, ...]]:
    """Allocates the pool and captures the graphs. Also returns a warning if it has none."""
    model, backend, cache = config.model, chosen.backend, limits.cache
    # The last page is the spare one, which the ledger does not know of.
    backend.allocate_pool(cache, total_pages + 1)
    graphs = None
    warnings: tuple[str, ...] = ()
    if chosen.attention != "reference" and any(layer.experts for layer in model.design.layers):
        warnings = ("Decoding slower, because CUDA graphs cannot capture a mixture of experts.",)
    elif chosen.attention != "reference":
        buckets = bucket_sizes(limits.max_running)
        shape = GraphShape(buckets, cache, limits.max_context, model.vocab_size, total_pages)
        try:
            graphs = DecodeGraphs(gpu, decoder.forward, shape)
        except CaptureError as error:
            warnings = (f"Decoding slower, because CUDA graphs cannot be captured: {error}",)

    def forward(layout: StepLayout) -> torch.Tensor:
        if graphs and graphs.covers(layout):
            return graphs.run(layout)
        return decoder.forward(backend.prepare(layout))

    sampler = make_sampler(model.vocab_size, tokens, partial(TorchChooser, device=gpu.device))
    return Runner(forward, sampler, cache, gpu.wait), warnings
