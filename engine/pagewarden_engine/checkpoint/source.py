"""Turns --model into a folder."""

import os.path
from collections.abc import Callable
from pathlib import Path

from pagewarden_engine.checkpoint.config import read_model_config
from pagewarden_engine.checkpoint.hub import download, is_hub_name
from pagewarden_engine.checkpoint.shards import local_shards
from pagewarden_engine.errors import StartupError


def locate(model: str, revision: str | None, on_progress: Callable[[int, int], None]) -> Path:
    """Returns the folder of a supported checkpoint whose weight files are all there.

    The model is a folder or a hub name. A download reports (bytes done, bytes in all), perhaps
    from another thread.
    """
    # Unlike pathlib, os.path raises nothing for an unknown ~user or a name that is too long.
    path = os.path.expanduser(model)  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise StartupError(f"--revision is for hub models, and {model} is a folder. Drop it.")
        folder = Path(path)
        read_model_config(folder)
        local_shards(folder)
        return folder
    if os.path.exists(path):  # noqa: PTH110
        raise StartupError(
            f"--model {model!r} is a file. Give the folder that holds config.json and the "
            "safetensors weights."
        )
    if not is_hub_name(model):
        raise StartupError(
            f"--model {model!r} is not a folder that exists, nor a hub name such as owner/model."
        )
    return download(model, revision, on_progress)
