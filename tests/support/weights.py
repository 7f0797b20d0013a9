"""Gives a back end weights, from torch tensors or from a checkpoint."""

import torch

from pagewarden_engine.checkpoint.folder import FolderCheckpoint
from pagewarden_engine.checkpoint.weight import FLOAT_TYPES, Weight
from pagewarden_engine.model.decoder import load_decoder
from pagewarden_engine.model.weights import Weights
from pagewarden_engine.protocol.cache import CacheSpec


def as_weight(tensor):
    """Shares the tensor's memory."""
    if tensor.dtype == torch.bfloat16:
        return Weight(tensor.view(torch.int16).numpy().view(FLOAT_TYPES["bfloat16"]))
    return Weight(tensor.numpy())


def load_model(folder, backend, *, max_context, page_size=16, pages, **flags):
    """Returns the decoder, with its pool allocated."""
    checkpoint = FolderCheckpoint(folder)
    config = checkpoint.config
    decoder = load_decoder(config, Weights(checkpoint, **flags), backend, max_context)
    cache = CacheSpec(page_size, config.layers, config.kv_heads, config.head_dim)
    backend.allocate_pool(cache, pages)
    return decoder
