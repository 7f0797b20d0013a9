"""The logits at every position of a text, as [positions, vocabulary], from each implementation."""

import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.native import run_c
from pagewarden_engine.backends.cpu.backend import CpuBackend
from pagewarden_engine.backends.cpu.quantization import quantize
from pagewarden_engine.backends.reference import ReferenceBackend
from pagewarden_engine.checkpoint.interface import Checkpoint
from pagewarden_engine.model.backend import Backend, StepLayout
from pagewarden_engine.model.decoder import load_decoder
from pagewarden_engine.model.weights import Weights
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.layer_caches import layer_caches

_PAGE_SIZE = 16
_LLAMA_DRIVER = Path(__file__).with_name("llama_logits.c")


@torch.no_grad()
def from_transformers(folder: Path, ids: list[int], threads: int) -> torch.Tensor:
    torch.set_num_threads(threads)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits: torch.Tensor = oracle(torch.tensor([ids]), use_cache=False).logits[0]
    return logits


def from_reference(
    checkpoint: Checkpoint, quantize_as: str, ids: list[int], threads: int
) -> torch.Tensor:
    """Float32 throughout, the cache too, over the dequantized weights."""
    torch.set_num_threads(threads)
    backend = ReferenceBackend(pool_dtype=torch.float32)
    weights = _weights(checkpoint, quantize_as, CpuBackend(1))
    [logits] = _forward(checkpoint, weights, backend, ids, ["float32"])
    return logits


def from_kernels(
    checkpoint: Checkpoint, quantize_as: str, bfloat16_rows: bool, ids: list[int], threads: int
) -> list[torch.Tensor]:
    """With the float16 cache, and with the int8 one."""
    torch.set_num_threads(1)  # its threads would spin against the kernels'
    backend = CpuBackend(threads, bfloat16_rows=bfloat16_rows)
    weights = _weights(checkpoint, quantize_as, backend)
    return _forward(checkpoint, weights, backend, ids, ["float16", "int8"])


def from_llama(build: Path, gguf: Path, ids: list[int], threads: int) -> torch.Tensor:
    """Through the library in a CMake build folder, and the headers that it was built from."""
    settings, libraries = build / "CMakeCache.txt", build / "bin"
    text = settings.read_text() if settings.is_file() else ""
    if not (source := re.search(r"^CMAKE_HOME_DIRECTORY:\w+=(.+)", text, re.MULTILINE)):
        raise BenchmarkError(f"{build} is not a folder that CMake built llama.cpp in.")
    flags = ["-w", f"-I{source[1]}/include", f"-I{source[1]}/ggml/include"]
    flags += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama"]
    output = bytearray(run_c(_LLAMA_DRIVER, flags, [gguf, threads, *ids]))
    return torch.frombuffer(output, dtype=torch.float32).view(len(ids), -1)


def _weights(checkpoint: Checkpoint, quantize_as: str, kernels: CpuBackend) -> Weights:
    return Weights(checkpoint, quantize=quantize_as, quantizer=partial(quantize, kernels.device))


def _forward(
    checkpoint: Checkpoint,
    weights: Weights,
    backend: Backend[Any, Any],
    ids: list[int],
    cache_types: list[str],
) -> list[torch.Tensor]:
    config = checkpoint.config
    decoder = load_decoder(config, weights, backend, len(ids))
    results = []
    for cache_type in cache_types:
        cache = CacheSpec(_PAGE_SIZE, layer_caches(config, len(ids)), cache_type)
        backend.allocate_pool(cache, cache.required_pages([0], 1, len(ids)))
        layout = StepLayout.alone(ids, cache)
        results.append(torch.as_tensor(decoder.forward(backend.prepare(layout))))
    return results
