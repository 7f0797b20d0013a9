"""What the server process knows of the model: all but its weights."""

from collections.abc import Callable
from dataclasses import dataclass

from pagewarden_engine.api import (
    Checkpoint,
    GenerationDefaults,
    Tokens,
    Vocabulary,
    WorkerConfig,
    open_checkpoint,
)
from pagewarden_engine.errors import StartupError
from pagewarden_service.settings import Settings
from pagewarden_service.text.codec import TextCodec
from pagewarden_service.text.formats.model_formats import ModelFormats


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str  # safe to show a client: never a whole path
    defaults: GenerationDefaults
    codec: TextCodec
    formats: ModelFormats
    context_window: int
    vocab_size: int  # ids that both the tokenizer and the model have are below this
    missing_ids: frozenset[int]
    eos_ids: frozenset[int]
    vocabulary: Vocabulary

    def has_token(self, token_id: int) -> bool:
        return 0 <= token_id < self.vocab_size and token_id not in self.missing_ids

    @property
    def tokens(self) -> Tokens:
        return Tokens(self.vocab_size, self.missing_ids, self.vocabulary)


def configure_worker(settings: Settings, on_download: Callable[[int, int], None]) -> WorkerConfig:
    """Downloads the checkpoint if need be, and reads its settings. Raises StartupError."""
    checkpoint = open_checkpoint(settings.model, settings.revision, on_download)
    most = checkpoint.config.context_window
    window = settings.max_context or most
    if not 2 <= window <= most:
        raise StartupError(f"--max-context must be from 2 to the model's {most}, not {window}.")
    return settings.fill(WorkerConfig, checkpoint=checkpoint, max_context=window)


def open_model(checkpoint: Checkpoint, window: int, tool_format: str) -> ServedModel:
    """Reads the tokenizer. Raises StartupError."""
    config, defaults = checkpoint.config, checkpoint.defaults
    codec = TextCodec(checkpoint.tokenizer())
    vocab_size = min(codec.vocab_size, config.vocab_size)
    # Checkpoints disagree with themselves about EOS, and missing one means never stopping.
    declared = config.eos_ids | defaults.eos_ids | codec.eos_ids
    eos_ids = frozenset(each for each in declared if each < vocab_size)
    formats = ModelFormats(codec, eos_ids, tool_format)
    return ServedModel(
        name=checkpoint.name,
        defaults=defaults,
        codec=codec,
        formats=formats,
        context_window=window,
        vocab_size=vocab_size,
        missing_ids=frozenset(each for each in codec.missing_ids if each < vocab_size),
        eos_ids=eos_ids,
        vocabulary=Vocabulary(
            codec.to_json(), tuple(sorted(eos_ids)), frozenset(formats.tokens.signs)
        ),
    )
