"""What the server process knows of the model: all but its weights."""

from dataclasses import dataclass
from pathlib import Path

from pagewarden_engine.checkpoint.config import (
    GenerationDefaults,
    ModelConfig,
    read_generation_config,
    read_model_config,
)
from pagewarden_engine.checkpoint.source import locate
from pagewarden_engine.errors import StartupError
from pagewarden_engine.grammar import Vocabulary
from pagewarden_engine.protocol.messages import WorkerConfig
from pagewarden_service.settings import Settings
from pagewarden_service.telemetry.logs import progress_logger
from pagewarden_service.text.codec import TextCodec


@dataclass(frozen=True, slots=True)
class ServedModel:
    name: str  # safe to show a client: never a whole path
    folder: Path
    config: ModelConfig
    defaults: GenerationDefaults
    codec: TextCodec
    context_window: int
    vocab_size: int  # ids that both the tokenizer and the model have are below this
    missing_ids: frozenset[int]
    eos_ids: frozenset[int]
    vocabulary: Vocabulary

    def has_token(self, token_id: int) -> bool:
        return 0 <= token_id < self.vocab_size and token_id not in self.missing_ids

    def worker_config(self, settings: Settings) -> WorkerConfig:
        return WorkerConfig(
            folder=self.folder,
            model=self.config,
            vocab_size=self.vocab_size,
            missing_ids=self.missing_ids,
            device=settings.device,
            dtype=settings.dtype,
            quantize=settings.quantize,
            attention=settings.attention,
            threads=settings.threads,
            page_size=settings.page_size,
            cache_pages=settings.cache_pages,
            cache_memory=settings.cache_memory,
            max_context=self.context_window,
            max_running=settings.max_running,
            step_tokens=settings.step_tokens,
            vocabulary=self.vocabulary,
        )


def open_model(settings: Settings) -> ServedModel:
    """Downloads the checkpoint if need be, and reads its small files. Raises StartupError."""
    folder = locate(settings.model, settings.revision, progress_logger("downloading"))
    config = read_model_config(folder)
    window = settings.max_context or config.context_window
    if not 2 <= window <= config.context_window:
        raise StartupError(
            f"--max-context must be from 2 to the model's {config.context_window}, not {window}."
        )
    defaults = read_generation_config(folder)
    codec = TextCodec.load(folder)
    vocab_size = min(codec.vocab_size, config.vocab_size)
    # Checkpoints disagree with themselves about EOS, and missing one means never stopping.
    declared = config.eos_ids | defaults.eos_ids | codec.eos_ids
    eos_ids = frozenset(each for each in declared if each < vocab_size)
    is_folder = Path(settings.model).expanduser() == folder
    return ServedModel(
        name=folder.resolve().name if is_folder else settings.model,
        folder=folder,
        config=config,
        defaults=defaults,
        codec=codec,
        context_window=window,
        vocab_size=vocab_size,
        missing_ids=frozenset(each for each in codec.missing_ids if each < vocab_size),
        eos_ids=eos_ids,
        vocabulary=Vocabulary(codec.to_json(), tuple(sorted(eos_ids))),
    )
