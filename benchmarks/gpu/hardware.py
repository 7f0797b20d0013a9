"""The device's clock and memory bandwidth, and the limit that this sets on a decode step."""

import math
import platform
import time

import torch

from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.stored import EMBEDDING
from pagewarden_engine.model.decoder import parameter_shapes

_COPY_BYTES = {"cuda": 2**31, "cpu": 2**27}  # far more than the caches hold
_COPIES = 5  # in one timing


def clock(device: str) -> float:
    """Seconds, read once the device has finished all that it was given, on every stream."""
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def probe(device: str) -> tuple[str, float]:
    """The device's name, and the bytes a second that its best copy reads and writes."""
    source = torch.ones(_COPY_BYTES[device], dtype=torch.uint8, device=device)
    target = torch.zeros_like(source)

    def copy_seconds() -> float:
        start = clock(device)
        for _ in range(_COPIES):
            target.copy_(source)
        return (clock(device) - start) / _COPIES

    name = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    return name, 2 * source.nbytes / min(copy_seconds() for _ in range(4))


def step_bytes(model: ModelConfig, streams: int, context: int) -> int:
    """What a decode step must read: every weight but the embedding, and each stream's cache."""
    weights = sum(
        math.prod(size) for name, size in parameter_shapes(model).items() if name != EMBEDDING
    )
    cache = streams * context * model.layers * 2 * model.kv_heads * model.head_dim
    return (weights + cache) * torch.bfloat16.itemsize
