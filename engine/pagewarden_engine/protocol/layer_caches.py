"""What each layer of a model keeps in the cache."""

from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.protocol.cache_layout import Keys, LayerCache


def layer_caches(config: ModelConfig, max_context: int) -> tuple[LayerCache, ...]:
    """A window that no sequence can outgrow is no window."""
    windows = (layer.window for layer in config.design.layers)
    return tuple(
        Keys(config.kv_heads, config.head_dim, window if window and window < max_context else None)
        for window in windows
    )
