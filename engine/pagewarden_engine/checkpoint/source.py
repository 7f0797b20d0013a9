"""Turns --model into a checkpoint, and --adapter into an adapter."""

import os.path
import re
from collections.abc import Callable
from pathlib import Path

from pagewarden_engine.checkpoint.adapter import Adapter
from pagewarden_engine.checkpoint.folder import FolderCheckpoint
from pagewarden_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from pagewarden_engine.checkpoint.gguf.header import starts_as_gguf
from pagewarden_engine.checkpoint.gguf.parts import is_gguf
from pagewarden_engine.checkpoint.interface import Checkpoint
from pagewarden_engine.errors import StartupError

_GGUF_TYPE = re.compile(r"[\w./+-]+")


def open_checkpoint(
    model: str,
    revision: str | None,
    on_progress: Callable[[int, int], None],
    outlines: Path | None = None,
) -> Checkpoint:
    """Returns a supported checkpoint whose weight files are all there.

    The model is a folder, a GGUF file, or a hub name, which a colon and a GGUF type may follow. A
    download reports (bytes done, bytes in all), perhaps from another thread. Given a folder for
    outlines, no weights are downloaded, and those that are missing read as zeros.
    """
    # Unlike pathlib, os.path raises nothing for an unknown ~user or a name that is too long.
    path = os.path.expanduser(model)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        if revision is not None:
            raise StartupError(f"--revision is for hub models, and {model} is on disk. Drop it.")
        return _open_path(Path(path))
    # Imported late, because the hub's library is slow to load and large.
    from pagewarden_engine.checkpoint.hub import download, is_hub_name

    name, colon, gguf_type = model.partition(":")
    if is_gguf(model) and not colon:
        raise StartupError(f"--model {model!r} is not a file that exists.")
    if not is_hub_name(name) or (colon and not _GGUF_TYPE.fullmatch(gguf_type)):
        raise StartupError(
            f"--model {model!r} is not a folder that exists, nor a hub name such as owner/model "
            "or owner/model:Q4_K_M."
        )
    found = download(name, gguf_type or None, revision, on_progress, outlines)
    return GgufCheckpoint(found, model) if colon else FolderCheckpoint(found, model)


def open_adapter(
    name: str,
    source: str,
    base: Checkpoint,
    on_progress: Callable[[int, int], None],
    outlines: Path | None = None,
) -> Adapter:
    """The source is a folder or a hub name."""
    if os.path.isdir(path := os.path.expanduser(source)):  # noqa: PTH111, PTH112
        return Adapter(name, Path(path), base)
    from pagewarden_engine.checkpoint.hub import download_adapter, is_hub_name

    if os.path.exists(path) or not is_hub_name(source):  # noqa: PTH110
        raise StartupError(
            f"--adapter {name}: {source!r} is not a folder that exists, nor a hub name such as "
            "owner/adapter."
        )
    return Adapter(name, download_adapter(source, on_progress, outlines), base)


def _open_path(path: Path) -> Checkpoint:
    if path.is_dir():
        if (files := sorted(path.glob("*.gguf"))) and not any(path.glob("*.safetensors")):
            raise StartupError(
                f"{path} is a folder of GGUF files. Give --model one, such as {str(files[0])!r}."
            )
        return FolderCheckpoint(path)
    if path.is_file() and (is_gguf(path.name) or starts_as_gguf(path)):
        return GgufCheckpoint(path)
    raise StartupError(
        f"--model {str(path)!r} is a file, but not a GGUF file. Give one, or the folder that holds "
        "config.json and the safetensors weights."
    )
