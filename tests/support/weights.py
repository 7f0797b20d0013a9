"""Gives a back end weights, from torch tensors or from a checkpoint."""

from functools import partial

import torch

from pagewarden_engine.checkpoint.source import open_checkpoint
from pagewarden_engine.checkpoint.weight import FLOAT_TYPES, Weight
from pagewarden_engine.model.decoder import load_decoder
from pagewarden_engine.model.weights import Weights
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.layer_caches import layer_caches


def as_weight(tensor):
    """Shares the tensor's memory."""
    if tensor.dtype == torch.bfloat16:
        return Weight(tensor.view(torch.int16).numpy().view(FLOAT_TYPES["bfloat16"]))
    return Weight(tensor.numpy())


def load_model(
    folder, backend, *, max_context, page_size=16, pages, cache_dtype="float16", **flags
):
    """Returns the decoder, with its pool allocated."""
    checkpoint = open_checkpoint(str(folder), None, lambda *_: None)
    config = checkpoint.config
    if "quantize" in flags:
        from pagewarden_engine.backends.cpu.quantization import quantize  # needs the kernels

        flags["quantizer"] = partial(quantize, backend.device)
    decoder = load_decoder(config, Weights(checkpoint, **flags), backend, max_context)
    cache = CacheSpec(page_size, layer_caches(config, max_context), cache_dtype)
    backend.allocate_pool(cache, pages)
    return decoder
