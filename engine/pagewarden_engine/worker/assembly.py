"""Puts a worker together: picks the back end, sizes the pool, loads the model, tries a step."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch

from pagewarden_engine.backends.cuda.assembly import assemble_on_gpu
from pagewarden_engine.backends.cuda.device import Gpu, find_gpu
from pagewarden_engine.backends.reference import ReferenceBackend
from pagewarden_engine.checkpoint.shards import local_shards
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.backend import Backend, StepLayout
from pagewarden_engine.model.decoder import load_decoder
from pagewarden_engine.protocol.messages import Ready, WorkerConfig
from pagewarden_engine.resources import free_memory, usable_cpus
from pagewarden_engine.worker.pool_size import pool_pages
from pagewarden_engine.worker.runner import Runner, make_sampler

if TYPE_CHECKING:
    from pagewarden_engine.backends.cpu.backend import CpuBackend

PAGE_SIZE = 16
MAX_RUNNING = 64
STEP_TOKENS = 256

_NO_KERNELS = "the C++ kernels were not built. Install a C++ compiler, then reinstall pagewarden"


def assemble(config: WorkerConfig, on_progress: Callable[[int, int], None]) -> tuple[Runner, Ready]:
    threads = config.threads or usable_cpus()
    if gpu := _choose_gpu(config.device, config.attention):
        if config.quantize != "none":
            raise StartupError(f"--quantize {config.quantize} needs --device cpu.")
        torch.set_num_threads(threads)
        return assemble_on_gpu(config, gpu, threads, on_progress)
    return _assemble_on_cpu(config, threads, on_progress)


def _choose_gpu(device: str, attention: str) -> Gpu | None:
    if attention == "cpu":
        if device not in ("auto", "cpu"):
            raise StartupError(f"--attention cpu cannot run on --device {device}.")
        return None
    gpu = None if device == "cpu" else find_gpu(device)
    if gpu is None and attention in ("triton", "flash-attn"):
        cause = "--device is cpu" if device == "cpu" else "none was found"
        raise StartupError(f"--attention {attention} needs an NVIDIA GPU, and {cause}.")
    return gpu


def _assemble_on_cpu(
    config: WorkerConfig, threads: int, on_progress: Callable[[int, int], None]
) -> tuple[Runner, Ready]:
    model = config.model
    cache = config.cache(config.page_size or PAGE_SIZE, "float16")
    max_running = config.max_running or MAX_RUNNING
    backend, attention, kernels = _choose_backend(config.attention, config.quantize, threads)

    # Before the weights, whose loading gives back the memory that parsing the tokenizer leaves.
    sampler = make_sampler(config, "cpu")
    weights = sum(shard.stat().st_size for shard in local_shards(config.checkpoint.folder))
    total_pages = pool_pages(config, cache, max_running, free_memory() - weights)
    decoder = load_decoder(
        config.checkpoint.folder,
        model,
        backend,
        dtype=config.dtype,
        max_context=config.max_context,
        on_progress=on_progress,
    )
    backend.allocate_pool(cache, total_pages)

    run: Callable[[Any], torch.Tensor] = decoder.forward
    if attention == "cpu":
        run = cast("CpuBackend", backend).with_replay(run)

    def forward(layout: StepLayout) -> torch.Tensor:
        return run(backend.prepare(layout))

    # A model that cannot take one step must not be called ready.
    zero = np.zeros(1, np.int32)
    forward(StepLayout(zero, zero, zero + 1, zero[None], zero))

    fell_back = config.attention == "auto" and attention == "reference"
    ready = Ready(
        device="cpu",
        attention=attention,
        kernels=kernels,
        reproducible=backend.reproducible,
        threads=threads,
        cache=cache,
        total_pages=total_pages,
        max_running=max_running,
        step_tokens=config.step_tokens or STEP_TOKENS,
        steps_in_flight=1,
        warnings=(f"Running many times slower, because {_NO_KERNELS}.",) if fell_back else (),
    )
    return Runner(forward, sampler, cache), ready


def _choose_backend(
    attention: str, quantize: str, threads: int
) -> tuple[Backend[Any, Any], str, str]:
    """Returns the back end, its name for --attention, and a word on its kernels."""
    if attention != "reference":
        try:
            from pagewarden_engine.backends.cpu.backend import CpuBackend
        except ImportError:
            if attention != "auto":
                raise StartupError(f"--attention {attention}: {_NO_KERNELS}.") from None
            if quantize != "none":
                raise StartupError(f"--quantize {quantize}: {_NO_KERNELS}.") from None
        else:
            # torch's threads would spin against the kernels', and would split the sampler's sums.
            torch.set_num_threads(1)
            backend = CpuBackend(threads, int8=quantize == "int8")
            return backend, "cpu", backend.instruction_set
    if quantize != "none":
        raise StartupError(f"--quantize {quantize} cannot run with --attention reference.")
    torch.set_num_threads(threads)
    return ReferenceBackend(), "reference", "torch"
