"""What each layer of a model keeps in the cache."""

from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.design import LayerDesign
from pagewarden_engine.protocol.cache_layout import Keys, LayerCache


def layer_caches(config: ModelConfig, max_context: int) -> tuple[LayerCache, ...]:
    """With a `max_context` of 0, no layer gives back its keys."""

    def kept_by(layer: LayerDesign) -> LayerCache:
        if layer.keys_from is not None:
            return None
        return layer.recurrence or Keys(*config.heads_of(layer), layer.window_within(max_context))

    return tuple(map(kept_by, config.design.layers))
