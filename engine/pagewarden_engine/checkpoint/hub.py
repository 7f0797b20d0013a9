"""Finds a model or an adapter on the Hugging Face hub, or in the hub's local cache.

A start with nothing to download costs one request, and loads only the library's HTTP client.
"""

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants, errors
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
    validate_repo_id,
)

from pagewarden_engine.checkpoint.adapter_settings import read_scaling
from pagewarden_engine.checkpoint.config import ADAPTER_FILE, read_model_config
from pagewarden_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from pagewarden_engine.checkpoint.gguf.hub_names import choose_files, has_only_gguf, offer
from pagewarden_engine.checkpoint.quantized.settings import GPTQ_FILE, find_quantization
from pagewarden_engine.checkpoint.shards import (
    ADAPTER_WEIGHTS,
    INDEX_FILE,
    adapter_file,
    local_shards,
    shard_names,
)
from pagewarden_engine.checkpoint.tokenizer_files import TOOL_TEMPLATE_FILE
from pagewarden_engine.errors import StartupError

log = logging.getLogger(__name__)

RETRY_DELAYS = (0.5, 1.0, 4.0)  # seconds
_LISTING_TIMEOUT = 10  # seconds
_COMMIT = re.compile("[0-9a-f]{40}")
# These say whether the model is supported, and which weight files it has.
_DECIDING_FILES = ("config.json", ADAPTER_FILE, INDEX_FILE, GPTQ_FILE)
_SMALL_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    TOOL_TEMPLATE_FILE,
)


def is_hub_name(model: str) -> bool:
    try:
        validate_repo_id(model)
    except errors.HFValidationError:
        return False
    return True


def download(
    model: str,
    gguf_type: str | None,
    revision: str | None,
    on_progress: Callable[[int, int], None],
    outlines: Path | None = None,
) -> Path:
    """The folder of the revision's newest commit or, failing that, of the one in the cache.

    Given a GGUF type, it is that file in the folder, or its first part. Given a folder for
    outlines, what the cache lacks goes there instead, with no weights in it.
    """
    cached = _CachedModel(model, revision or "main", gguf_type)
    newest = partial(_Commit, model, revision, cached, on_progress, outlines)
    explain = partial(_explain, flag="--model", model=model, revision=revision)
    if gguf_type:
        fetch, whole = partial(_fetch_gguf, gguf_type), partial(cached.whole_gguf, gguf_type)
        return _newest_or_cached(newest, fetch, whole, cached, explain)
    return _newest_or_cached(newest, _fetch_folder, cached.whole_snapshot, cached, explain)


def download_adapter(
    adapter: str, on_progress: Callable[[int, int], None], outlines: Path | None = None
) -> Path:
    cached = _CachedModel(adapter, "main", None)
    newest = partial(_Commit, adapter, None, cached, on_progress, outlines)
    explain = partial(_explain, flag="--adapter", model=adapter, revision=None)
    return _newest_or_cached(newest, _fetch_adapter, cached.whole_adapter, cached, explain)


def _newest_or_cached(
    newest: "Callable[[], _Commit]",
    fetch: "Callable[[_Commit], Path]",
    find_whole: Callable[[], Path | None],
    cached: "_CachedModel",
    explain: Callable[[Exception], tuple[str, bool]],
) -> Path:
    delays = list(RETRY_DELAYS)
    while True:
        # Network errors have the types of whichever HTTP library this huggingface_hub is built on,
        # so nothing narrower than Exception catches them all.
        try:
            found = fetch(commit := newest())
            # Only now, so that a failed update leaves the revision on its last whole snapshot.
            commit.keep()
            return found
        except Exception as error:
            problem, may_pass = explain(error)
            if whole := find_whole():
                if not isinstance(error, errors.OfflineModeIsEnabled):
                    log.warning("Starting from the cached commit %s. %s", cached.commit(), problem)
                return whole
            if not (may_pass and delays):
                raise StartupError(problem) from error
        time.sleep(delays.pop(0))


class _CachedModel:
    """One revision of a model, in the layout that the hub documents for its cache."""

    def __init__(self, model: str, revision: str, gguf_type: str | None) -> None:
        self._root = Path(constants.HF_HUB_CACHE) / f"models--{model.replace('/', '--')}"
        self._revision = revision
        self._ref = self._shared_ref = self._root / "refs" / revision
        if gguf_type:  # types are fetched one at a time, so each may be whole at another commit
            self._ref = self._root / "refs" / f"{revision}--{quote(gguf_type.lower(), safe='')}"

    def snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def whole_snapshot(self) -> Path | None:
        commit = self.commit()
        folder = self.snapshot(commit)
        if not (_COMMIT.fullmatch(commit) and (folder / "config.json").exists()):
            return None
        read_model_config(folder)
        try:
            local_shards(folder)
        except StartupError:
            return None
        return folder if (folder / "tokenizer.json").exists() else None

    def whole_gguf(self, gguf_type: str) -> Path | None:
        if _COMMIT.fullmatch(commit := self.commit()):
            folder = self.snapshot(commit)
            with contextlib.suppress(OSError, StartupError):
                files = [p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file()]
                return folder / choose_files(files, str(folder), gguf_type)[0]
        return None

    def whole_adapter(self) -> Path | None:
        folder = self.snapshot(commit := self.commit())
        return folder if _COMMIT.fullmatch(commit) and (folder / ADAPTER_WEIGHTS).exists() else None

    def point_to(self, commit: str) -> None:
        if commit not in (self._revision, _read_ref(self._ref)):
            with contextlib.suppress(OSError):  # a read-only cache still serves
                self._ref.parent.mkdir(parents=True, exist_ok=True)
                draft = self._ref.with_name(f"{self._ref.name}.{os.urandom(4).hex()}")
                draft.write_text(commit)
                draft.replace(self._ref)

    def commit(self) -> str:
        return _read_ref(self._ref) or _read_ref(self._shared_ref) or self._revision


def _read_ref(path: Path) -> str | None:
    try:
        return path.read_text().strip()
    except (OSError, ValueError):
        return None


class _Commit:
    """The files of a revision's newest commit, and the folder that they are fetched into."""

    def __init__(
        self,
        model: str,
        revision: str | None,
        cached: _CachedModel,
        on_progress: Callable[[int, int], None],
        outlines: Path | None,
    ) -> None:
        self.model = model
        self._id, self.files = _list_files(model, revision)
        self._snapshot = cached.snapshot(self._id)
        self.folder = outlines / model if outlines else self._snapshot
        self._cached = cached
        self._on_progress = on_progress

    def fetch(self, names: Iterable[str], *, quietly: bool = False) -> None:
        missing = [name for name in names if name in self.files]
        missing = [name for name in missing if not (self.folder / name).exists()]
        if missing and self.folder != self._snapshot:
            from pagewarden_engine.checkpoint.hub_outlines import outline_files

            outline_files(self.model, self._id, missing, self._snapshot, self.folder)
        elif missing:
            from pagewarden_engine.checkpoint.hub_files import fetch_files

            report = (lambda *_: None) if quietly else self._on_progress
            fetch_files(self.model, self._id, missing, self.folder, report)

    def keep(self) -> None:
        if self.folder == self._snapshot:
            self._cached.point_to(self._id)


def _fetch_folder(commit: _Commit) -> Path:
    model, files, folder = commit.model, commit.files, commit.folder
    if has_only_gguf(files):
        raise StartupError(f"{model} has its weights as GGUF files. {offer(files, model)}")
    if files.isdisjoint({"config.json", ADAPTER_FILE}):
        raise StartupError(f"{model} has no config.json. {offer(files, model)}")
    commit.fetch(_DECIDING_FILES, quietly=True)
    read_model_config(folder)
    find_quantization(folder)
    # Weights go last, so that a snapshot which has them has everything.
    commit.fetch([*_SMALL_FILES, *shard_names(folder, files, model)])
    return folder


def _fetch_gguf(gguf_type: str, commit: _Commit) -> Path:
    parts = choose_files(commit.files, commit.model, gguf_type)
    commit.fetch(parts)
    GgufCheckpoint(commit.folder / parts[0])  # or the cached commit stays
    return commit.folder / parts[0]


def _fetch_adapter(commit: _Commit) -> Path:
    if ADAPTER_FILE not in commit.files:
        raise StartupError(f"{commit.model} has no {ADAPTER_FILE}, so it is not a PEFT adapter.")
    commit.fetch([ADAPTER_FILE], quietly=True)
    read_scaling(commit.folder)
    commit.fetch([adapter_file(commit.files, commit.model)])
    return commit.folder


def _list_files(model: str, revision: str | None) -> tuple[str, set[str]]:
    # HfApi.model_info asks the same, but takes longer to import than the rest of a warm start.
    url = f"{constants.ENDPOINT}/api/models/{model}"
    if revision is not None:
        url += f"/revision/{quote(revision, safe='')}"
    response = get_session().get(url, headers=build_hf_headers(), timeout=_LISTING_TIMEOUT)
    hf_raise_for_status(response)
    listing = response.json()
    if not _COMMIT.fullmatch(listing["sha"]):
        raise ValueError("the listing names no commit")
    return listing["sha"], {file["rfilename"] for file in listing["siblings"]}


def _explain(error: BaseException, flag: str, model: str, revision: str | None) -> tuple[str, bool]:
    """The line for the operator, and whether another try might succeed."""
    failed = f"{model} cannot be downloaded"
    match error:
        case StartupError():
            return str(error), False
        case errors.LocalEntryNotFoundError(__cause__=Exception() as cause):
            return _explain(cause, flag, model, revision)
        case errors.GatedRepoError():
            return f"{model} is gated. Accept its terms on the hub, and set HF_TOKEN.", False
        case errors.RepositoryNotFoundError():
            return (
                f"{flag} {model} is neither a folder nor a model on the hub. Check the spelling, "
                "or set HF_TOKEN if it is private."
            ), False
        case errors.RevisionNotFoundError():
            advice = "Give --revision a branch, tag or commit."
            return f"{model} has no revision {revision!r}. {advice}", False
        case errors.OfflineModeIsEnabled():
            return (
                f"{model} is not fully in the local cache, and HF_HUB_OFFLINE is set. Unset it, "
                f"or give {flag} a folder."
            ), False
        case errors.HfHubHTTPError():
            status = error.response.status_code
            busy = status in (408, 429) or status >= 500
            advice = "Try again later." if busy else "Check the name and HF_TOKEN."
            return f"{failed}: the hub answered HTTP {status}. {advice}", busy
        case OSError(strerror=str(reason)) if not isinstance(error, ConnectionError):
            advice = "Set HF_HOME to a writable folder with room."
            return f"{model} cannot be saved: {reason}. {advice}", False
        case _:
            return (
                f"{failed}: the hub cannot be reached ({type(error).__name__}). Check the network, "
                f"or give {flag} a folder."
            ), True
