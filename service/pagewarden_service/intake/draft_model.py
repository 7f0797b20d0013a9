"""Opens --draft-model, and checks that it can draft for the model."""

from collections.abc import Callable
from pathlib import Path

from pagewarden_engine.api import Checkpoint, open_checkpoint
from pagewarden_engine.errors import StartupError
from pagewarden_service.settings import Settings
from pagewarden_service.text.loading import load_tokenizer

DEFAULT_LENGTH = 6  # of the longest draft, where --speculate sets none
_LEAST_IN_COMMON = 0.9  # sizes of one model may differ in their added and unused tokens


def open_draft(
    settings: Settings,
    model: Checkpoint,
    on_download: Callable[[int, int], None],
    outlines: Path | None = None,
) -> Checkpoint | None:
    """Raises StartupError."""
    if settings.draft_model is None:
        return None
    try:
        draft = open_checkpoint(settings.draft_model, None, on_download, outlines)
    except StartupError as error:
        raise StartupError(f"--draft-model: {str(error).removeprefix('--model ')}") from None
    ours, theirs = _vocabulary(model), _vocabulary(draft)
    common = ours.keys() & theirs.keys()
    if len(common) < _LEAST_IN_COMMON * len(ours) or any(ours[t] != theirs[t] for t in common):
        raise StartupError(f"--draft-model {draft.name} has another tokenizer than {model.name}.")
    if (needed := max(ours.values()) + 1) > draft.config.vocab_size:
        raise StartupError(
            f"--draft-model {draft.name} has {draft.config.vocab_size} token ids, and "
            f"{model.name} uses {needed}."
        )
    return draft


def _vocabulary(checkpoint: Checkpoint) -> dict[str, int]:
    ids = load_tokenizer(checkpoint.tokenizer()).tokenizer.get_vocab()
    return {token: each for token, each in ids.items() if each < checkpoint.config.vocab_size}
