"""Turns --model into a checkpoint."""

import os.path
from collections.abc import Callable
from pathlib import Path

from pagewarden_engine.checkpoint.folder import FolderCheckpoint
from pagewarden_engine.checkpoint.interface import Checkpoint
from pagewarden_engine.errors import StartupError


def open_checkpoint(
    model: str, revision: str | None, on_progress: Callable[[int, int], None]
) -> Checkpoint:
    """Returns a supported checkpoint whose weight files are all there.

    The model is a folder or a hub name. A download reports (bytes done, bytes in all), perhaps
    from another thread.
    """
    # Unlike pathlib, os.path raises nothing for an unknown ~user or a name that is too long.
    path = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise StartupError(f"--revision is for hub models, and {model} is a folder. Drop it.")
        return FolderCheckpoint(Path(path))
    if os.path.exists(path):  # noqa: PTH110
        raise StartupError(
            f"--model {model!r} is a file. Give the folder that holds config.json and the "
            "safetensors weights."
        )
    # Imported late, because the hub's library is slow to load and large.
    from pagewarden_engine.checkpoint.hub import download, is_hub_name

    if not is_hub_name(model):
        raise StartupError(
            f"--model {model!r} is not a folder that exists, nor a hub name such as owner/model."
        )
    return FolderCheckpoint(download(model, revision, on_progress), model)
