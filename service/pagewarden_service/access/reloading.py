"""Keeps a setting up to date with the files that it is read from."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

import structlog

from pagewarden_engine.errors import StartupError

log = structlog.get_logger()

POLL_SECONDS = 0.5

_T = TypeVar("_T")


class Reloadable(Generic[_T]):
    def __init__(self, what: str, read: Callable[..., _T], *paths: Path | None) -> None:
        """`read` takes the paths, and raises StartupError, as this does."""
        self.what = what
        self.has_failed = False  # so `value` is older than the files
        self._read, self._paths = read, paths
        self._files = [path for path in paths if path]
        self._asked = asyncio.Event()
        self._version_read = self._version()
        self.value = read(*paths)

    def ask(self) -> None:
        """Has the files read at once, changed or not."""
        self._asked.set()

    async def follow(self, on_reload: Callable[[], None]) -> NoReturn:
        seen = self._version_read
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._asked.wait()
            # A change must stand for a whole poll: the file may be half written, or one of a pair.
            before, seen = seen, await asyncio.to_thread(self._version)
            if self._asked.is_set() or before == seen != self._version_read:
                self._asked.clear()
                self._version_read = seen
                if await asyncio.to_thread(self._reload):
                    on_reload()
                    log.info("reloaded", what=self.what)

    def _reload(self) -> bool:
        try:
            for path in self._files:
                if path.is_fifo():  # it is empty now, or opening it would never return
                    raise StartupError(f"{path} is a pipe, which can be read only once.")
            self.value, self.has_failed = self._read(*self._paths), False
        except Exception as error:  # no file may end the server
            self.has_failed = True
            # A library's own message might quote a key.
            cause = error if isinstance(error, StartupError) else f"{type(error).__name__}."
            log.error("reload_failed", what=self.what, cause=f"{cause} The old settings stay.")
        return not self.has_failed

    def _version(self) -> list[object]:
        """Links are followed, since Kubernetes changes a secret by swapping one."""
        return list(map(_version_of, self._files))


def _version_of(path: Path) -> object:
    try:
        found = path.stat()
    except OSError as error:
        return error.errno
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
