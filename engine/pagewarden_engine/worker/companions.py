"""What a worker loads beside the model's own weights: its adapters and its draft model."""

from collections.abc import Callable
from typing import Any

from xxhash import xxh3_128_hexdigest

from pagewarden_engine.checkpoint.design import DeltaRule
from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.backend import Backend
from pagewarden_engine.model.decoder import Decoder, load_decoder
from pagewarden_engine.model.weights import Weights
from pagewarden_engine.protocol.layer_caches import layer_caches
from pagewarden_engine.protocol.messages import WorkerConfig


class Companions:
    def __init__(
        self,
        config: WorkerConfig,
        dtype: str,
        quantizer: Callable[[Weight, str], Weight] | None = None,
    ) -> None:
        """With no quantizer, the back end takes only floats. Raises StartupError."""
        self._config = config
        self._draft = None
        if draft := config.draft:
            if any(isinstance(each, DeltaRule) for each in layer_caches(draft.config, 0)):
                raise StartupError(f"--draft-model {draft.name} is recurrent, and so cannot draft.")
            # No output depends on a draft's precision, and its time goes into reading its weights.
            rounding = "int8" if config.quantize == "none" and quantizer else config.quantize
            self._draft = Weights(
                draft, dtype, quantize=rounding, quantizer=quantizer, widened=not quantizer
            )

    @property
    def loaded_size(self) -> int:
        adapters = sum(adapter.loaded_size for adapter in self._config.adapters)
        return adapters + (self._draft.loaded_size if self._draft else 0)

    def digest_with(self, weights: Weights) -> str:
        """Of all that an answer depends on."""
        adapters = (adapter.digest() for adapter in self._config.adapters)
        return xxh3_128_hexdigest(" ".join([weights.digest, *adapters]).encode())

    def load_draft(self, backend: Backend[Any, Any], positions: int) -> Decoder[Any, Any] | None:
        config = self._config
        if not (config.draft and self._draft):
            return None
        return load_decoder(
            config.draft.config,
            self._draft,
            backend,
            config.max_context,
            positions,
            first_layer=config.model.layers,
        )
