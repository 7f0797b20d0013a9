"""Reads files again when they change, or when asked to."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

import click
import structlog

log = structlog.get_logger()

_POLL_SECONDS = 0.5

_T = TypeVar("_T")


class Reloadable(Generic[_T]):
    def __init__(self, what: str, read: Callable[[], _T], *files: str | None) -> None:
        """`read` raises ClickException, and so does this."""
        self._what = what
        self._read = read
        self._files = [Path(file) for file in files if file]
        self._asked = asyncio.Event()
        self._version_read = self._version()
        self.value = read()

    def ask(self) -> None:
        self._asked.set()

    async def follow(self) -> NoReturn:
        seen = self._version_read
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS if self._files else None):
                    await self._asked.wait()
            # Only a change that has lasted for one poll, as a key may follow its certificate.
            before, seen = seen, await asyncio.to_thread(self._version)
            if self._asked.is_set() or before == seen != self._version_read:
                self._asked.clear()
                self._version_read = seen
                if self._files:
                    await asyncio.to_thread(self._reload)

    def _reload(self) -> None:
        try:
            for file in self._files:
                if file.is_fifo():  # opening it again might never return
                    raise click.ClickException(f"{file} is a pipe, which is read only once.")
            self.value = self._read()
        except Exception as error:  # no file may end the reloading, or the gateway
            # A library's own message might quote a key.
            cause = error if isinstance(error, click.ClickException) else f"{type(error).__name__}."
            log.error("gateway_reload_failed", what=self._what, cause=f"{cause} The old ones stay.")
        else:
            log.info("gateway_reloaded", what=self._what)

    def _version(self) -> list[object]:
        return list(map(_version_of, self._files))


def _version_of(file: Path) -> object:
    try:
        found = file.stat()  # through links, since Kubernetes swaps one to change a secret
    except OSError as error:
        return error.errno
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
