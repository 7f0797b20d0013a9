"""Starts, watches and stops the programs under test."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness.errors import BenchmarkError

LOOPBACK = "127.0.0.1"

# Seconds.
_START_TIMEOUT = 900  # it may include a download
_STOP_TIMEOUT = 10
_IDLE_TIMEOUT = 15
_IDLE_WINDOW = 0.25

_IDLE_LOAD = 0.1  # of one core


@dataclass(frozen=True, slots=True)
class Program:
    name: str
    process: subprocess.Popen[bytes]
    log_path: Path

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def descendants(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def resident_bytes(self) -> int:
        processes = [psutil.Process(self.process.pid), *self.descendants()]
        return sum(process.memory_info().rss for process in processes)

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in [psutil.Process(self.process.pid), *self.descendants()]:
            with contextlib.suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                total += times.user + times.system
        return total

    async def wait_until(self, ready: Callable[[], Awaitable[bool]]) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while not await ready():
            if self.process.poll() is not None:
                tail = "\n".join(self.log().splitlines()[-10:])
                raise BenchmarkError(
                    f"{self.name} exited with status {self.process.returncode}:\n{tail}"
                )
            if time.monotonic() > deadline:
                raise BenchmarkError(f"{self.name} was not ready after {_START_TIMEOUT} seconds.")
            await asyncio.sleep(0.1)


@contextlib.contextmanager
def running(
    name: str, command: Sequence[object], env: Mapping[str, str] | None = None
) -> Iterator[Program]:
    """Runs a command in a process group of its own, none of which outlives the `with`."""
    with tempfile.NamedTemporaryFile(prefix="pagewarden-benchmark-", suffix=".log") as log:
        try:
            process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **(env or {})},
                process_group=0,
            )
        except OSError as error:
            raise BenchmarkError(f"Cannot run {command[0]}: {error.strerror}.") from None
        try:
            yield Program(name, process, Path(log.name))
        finally:
            try:
                process.terminate()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_TIMEOUT)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


async def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


async def wait_until_idle(programs: Sequence[Program], patience: float = _IDLE_TIMEOUT) -> None:
    """Thread pools spin for a while after their work, which would slow the next server's turn."""
    deadline = time.monotonic() + patience
    while True:
        before = [program.cpu_seconds() for program in programs]
        await asyncio.sleep(_IDLE_WINDOW)
        busy = [
            program.name
            for program, start in zip(programs, before, strict=True)
            if program.cpu_seconds() - start > _IDLE_LOAD * _IDLE_WINDOW
        ]
        if not busy:
            return
        if time.monotonic() > deadline:
            raise BenchmarkError(f"{busy[0]} uses the CPU while idle, which is unfair to the rest.")
