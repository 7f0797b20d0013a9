"""Outlines the hub's weight files: each has its true size and header, and holes for its weights.

Start-up's own code can then check and size a model that has not been downloaded.
"""

import io
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from huggingface_hub import get_hf_file_metadata, hf_hub_url
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    get_session,
    hf_raise_for_status,
)

from pagewarden_engine.checkpoint.gguf.header import parse_header
from pagewarden_engine.checkpoint.gguf.parts import is_gguf
from pagewarden_engine.checkpoint.safetensors_files import FileTensor, tensors_in
from pagewarden_engine.errors import StartupError

_TIMEOUT = 10  # seconds of silence
_AT_ONCE = 8  # files
_LONGEST_HEADER = 100_000_000  # bytes, as safetensors has it
# The parts of a quantized matrix that are read to check it and to size it.
_DESCRIPTIONS = {"g_idx", "weight_g_idx", "weight_shape", "qzeros", "weight_zero_point"}


def outline_files(model: str, commit: str, names: list[str], snapshot: Path, folder: Path) -> None:
    """What the cache's snapshot has is linked to, and a file that holds no weights comes whole."""
    urls = {}
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (snapshot / name).exists():
            (folder / name).symlink_to((snapshot / name).resolve())
        else:
            urls[folder / name] = hf_hub_url(model, name, revision=commit)
    try:
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(_outline, urls, urls.values()))
        _describe_matrices({path: urls[path] for path in urls if path.suffix == ".safetensors"})
    except Exception:
        for path in urls:  # or the next try would take them for finished
            path.unlink(missing_ok=True)
        raise


def _outline(path: Path, url: str) -> None:
    # With so small a buffer, it fetches no more than is asked for.
    file: io.BufferedReader = io.BufferedReader(_Outline(path, url), buffer_size=8)
    with file:
        if is_gguf(path.name):
            for tensor in parse_header(path, file).tensors.values():
                if tensor.name.startswith("rope_"):  # settings, in the form of a tensor
                    _write(path, tensor.offset, _fetch(url, tensor.offset, tensor.size))
        elif path.suffix == ".safetensors":
            if (length := int.from_bytes(file.read(8), "little")) <= _LONGEST_HEADER:
                file.read(length)
        else:
            file.read(path.stat().st_size)


class _Outline(io.FileIO):
    """A file of holes, which are filled as they are read."""

    def __init__(self, path: Path, url: str) -> None:
        self._url, self._size = url, get_hf_file_metadata(url).size or 0
        super().__init__(path, "w+")
        self.truncate(self._size)

    def readinto(self, buffer: Any) -> int:
        data = _fetch(self._url, self.tell(), min(len(buffer), self._size - self.tell()))
        buffer[: len(data)] = data
        return self.write(data)


def _describe_matrices(urls: dict[Path, str]) -> None:
    """Matrices of one kind and shape are taken to be alike, or there would be thousands to ask."""
    modules: dict[str, list[FileTensor]] = defaultdict(list)
    for path in urls:
        for tensor in tensors_in(path):
            modules[tensor.name.rpartition(".")[0]].append(tensor)
    fetched: dict[object, bytes] = {}
    for module, parts in modules.items():
        kind = module.rpartition(".")[2], frozenset((t.part, t.type, t.shape) for t in parts)
        for tensor in parts:
            if tensor.part in _DESCRIPTIONS:
                if (key := (kind, tensor.part)) not in fetched:
                    fetched[key] = _fetch(urls[tensor.path], tensor.offset, tensor.size)
                _write(tensor.path, tensor.offset, fetched[key])


def _fetch(url: str, offset: int, size: int) -> bytes:
    if not size:
        return b""
    wanted = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
    with get_session().stream(
        "GET", url, headers=build_hf_headers() | wanted, timeout=_TIMEOUT, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        # A mirror may ignore the range. What it sends is then read only as far as is needed.
        first = 0 if response.status_code == 206 else offset
        if first > _LONGEST_HEADER:
            raise StartupError(f"{url} is not served in ranges, so it must be downloaded whole.")
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if len(data) >= first + size:
                return bytes(data[first : first + size])
    raise ConnectionError("the file ended early")


def _write(path: Path, offset: int, data: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
