"""Downloads files of one commit into the hub's cache, with progress, leaving no partial file."""

import atexit
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

_PARTIAL = ".incomplete"


def fetch_files(
    model: str,
    commit: str,
    names: list[str],
    snapshot: Path,
    on_progress: Callable[[int, int], None],
) -> None:
    # Each file is asked for its size, because a mirror may leave sizes out of its listing.
    files = {name: get_hf_file_metadata(hf_hub_url(model, name, revision=commit)) for name in names}
    total = sum(file.size or 0 for file in files.values())
    finished = reported = 0

    def report(file_bytes: int) -> None:
        # A file may have two bars, for the network and the disk, and a retry rewinds them.
        nonlocal reported
        done = finished + min(file_bytes, size)
        if done > reported:
            reported = done
            on_progress(done, total)

    for name, file in files.items():
        size = file.size or 0
        hf_hub_download(model, name, revision=commit, tqdm_class=_progress_bar(report))
        report(size)
        finished += size
        # A process that was killed may have left part of this file, which nobody will finish now.
        for partial in (snapshot.parents[1] / "blobs").glob(f"*{_PARTIAL}"):
            if partial.name.startswith(f"{file.etag}."):
                partial.unlink(missing_ok=True)


@atexit.register
def _remove_open_partial_files() -> None:
    """The process may end while a thread downloads. Files of other processes are left alone."""
    for file in psutil.Process().open_files():
        if file.path.endswith(_PARTIAL):
            Path(file.path).unlink(missing_ok=True)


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
