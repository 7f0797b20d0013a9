"""Downloads a checkpoint from the Hugging Face hub, or finds it in the hub's local cache."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.utils import tqdm, validate_repo_id  # type: ignore[attr-defined]

from pagewarden_engine.checkpoint.config import read_model_config
from pagewarden_engine.checkpoint.shards import INDEX_FILE, local_shards, shard_names
from pagewarden_engine.errors import StartupError

_LISTING_TIMEOUT = 10  # seconds, after which the cache is tried
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)


def is_hub_name(model: str) -> bool:
    try:
        validate_repo_id(model)
    except errors.HFValidationError:
        return False
    return True


def download(model: str, revision: str | None, on_progress: Callable[[int, int], None]) -> Path:
    # Network errors have the types of whichever HTTP library this huggingface_hub is built on, so
    # nothing narrower than Exception catches them all.
    try:
        info = HfApi().model_info(model, revision=revision, timeout=_LISTING_TIMEOUT)
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
        raise _explain(error, model, revision) from error
    except Exception as error:
        if folder := _find_cached(model, revision):
            return folder
        raise _explain(error, model, revision) from error

    files = {file.rfilename for file in info.siblings or ()}
    if "config.json" not in files:
        raise StartupError(f"{model} has no config.json. Choose a model in transformers' format.")
    try:
        return _fetch(model, revision, files, on_progress)
    except StartupError:
        raise
    except Exception as error:
        raise _explain(error, model, revision) from error


def _fetch(
    model: str, revision: str | None, files: set[str], on_progress: Callable[[int, int], None]
) -> Path:
    silent = _progress_bar(lambda _: None)
    # Asking by the revision's name records its commit in the cache, for a later start offline.
    folder = Path(
        hf_hub_download(model, "config.json", revision=revision, tqdm_class=silent)
    ).parent
    commit = folder.name
    read_model_config(folder)
    if INDEX_FILE in files:
        hf_hub_download(model, INDEX_FILE, revision=commit, tqdm_class=silent)

    # Weights go last, so that a cache which has them has everything.
    wanted = [name for name in _SMALL_FILES if name in files] + shard_names(folder, files, model)
    # Each file is asked for its size, because a mirror may leave sizes out of its listing.
    missing = {
        name: get_hf_file_metadata(hf_hub_url(model, name, revision=commit)).size or 0
        for name in wanted
        if not (folder / name).exists()
    }
    total = sum(missing.values())
    finished = reported = 0

    def report(file_bytes: int) -> None:
        # A file may have two bars, for the network and the disk, and a retry rewinds them.
        nonlocal reported
        done = finished + min(file_bytes, size)
        if done > reported:
            reported = done
            on_progress(done, total)

    for name, size in missing.items():
        hf_hub_download(model, name, revision=commit, tqdm_class=_progress_bar(report))
        report(size)
        finished += size
    return folder


def _progress_bar(report: Callable[[int], None]) -> type[tqdm]:
    """A bar that draws nothing and reports its count: the hub's only hook for progress."""

    class Bar(tqdm):
        # tqdm would otherwise start a thread and make a semaphore.
        monitor_interval = 0
        _lock = threading.RLock()

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            report(int(self.n))

    return Bar


def _find_cached(model: str, revision: str | None) -> Path | None:
    config = try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    read_model_config(folder)
    try:
        local_shards(folder)
    except StartupError:  # an unfinished download
        return None
    return folder


def _explain(error: Exception, model: str, revision: str | None) -> StartupError:
    uncached = f"{model} is not fully in the local cache"
    match error:
        case errors.GatedRepoError():
            message = f"{model} is gated. Accept its terms on the hub, and set HF_TOKEN."
        case errors.RepositoryNotFoundError():
            message = (
                f"--model {model} is neither a folder nor a model on the hub. Check the spelling, "
                "or set HF_TOKEN if it is private."
            )
        case errors.RevisionNotFoundError():
            message = (
                f"{model} has no revision {revision!r}. Give --revision a branch, tag or commit."
            )
        case errors.OfflineModeIsEnabled():
            message = f"{uncached}, and HF_HUB_OFFLINE is set. Unset it, or give --model a folder."
        case errors.HfHubHTTPError():
            message = (
                f"{uncached}, and the hub answered HTTP {error.response.status_code}. Check the "
                "name and HF_TOKEN, or try again later."
            )
        case OSError(strerror=str(reason)) if not isinstance(error, ConnectionError):
            message = (
                f"{model} cannot be saved: {reason}. Set HF_HOME to a writable folder with room."
            )
        case _:
            message = (
                f"{uncached}, and the hub cannot be reached ({type(error).__name__}). Check the "
                "network, or give --model a folder."
            )
    return StartupError(message)
