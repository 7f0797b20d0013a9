"""llama.cpp's server, called through its own streaming endpoint."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.peer import REQUEST_TIMEOUT, Answer, Arrival
from benchmarks.harness.processes import LOOPBACK, Program, free_port, running
from benchmarks.harness.workloads import WARM_UP, Workload

NAME = "llama-server"
# Each slot has a cache of its own, or all share one, which wins some workloads and loses others.
CONFIGURATIONS = ("split", "unified")

_SLOTS = 16
_CONTEXT_STEP = 256  # tokens; llama.cpp sizes its cache in these


@dataclass(frozen=True, slots=True)
class LlamaPeer:
    program: Program
    port: int
    readers: ThreadPoolExecutor  # one thread for each slot: asyncio's own pool may have fewer

    async def is_ready(self) -> bool:
        return await asyncio.get_running_loop().run_in_executor(self.readers, self._is_ready)

    async def generate(
        self, prompt: Sequence[int], max_tokens: int, top_p: float | None = None
    ) -> Answer:
        loop = asyncio.get_running_loop()
        try:
            return await loop.run_in_executor(
                self.readers, self._generate, prompt, max_tokens, top_p
            )
        except (OSError, HTTPException) as error:
            raise BenchmarkError(f"{self.program.name} did not answer: {error}") from None

    def _is_ready(self) -> bool:
        try:
            with closing(HTTPConnection(LOOPBACK, self.port, timeout=5)) as connection:
                connection.request("GET", "/health")
                return connection.getresponse().status == HTTPStatus.OK
        except (OSError, HTTPException):
            return False

    def _generate(self, prompt: Sequence[int], max_tokens: int, top_p: float | None) -> Answer:
        request = {
            "prompt": prompt,
            "n_predict": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
        }
        if top_p is not None:  # its defaults would cut the vocabulary to 40 tokens first
            request |= {"temperature": 1, "top_p": top_p, "top_k": 0, "min_p": 0}
        token_ids: list[int] = []
        arrivals = []
        written = 0
        sent = time.perf_counter()
        with closing(HTTPConnection(LOOPBACK, self.port, timeout=REQUEST_TIMEOUT)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", "/completion", json.dumps(request), headers)
            response = connection.getresponse()
            if response.status != HTTPStatus.OK:
                raise BenchmarkError(f"{self.program.name} refused: {response.read(500)!r}")
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                event = json.loads(line.removeprefix(b"data:"))
                if "error" in event:
                    raise BenchmarkError(f"{self.program.name} failed: {event['error']}")
                if new := event["tokens_predicted"] - written:
                    arrivals.append(Arrival(time.perf_counter() - sent, new))
                    written += new
                if event["stop"]:
                    cached = event["timings"]["cache_n"]
                    return Answer(token_ids, event["tokens_evaluated"], cached, written, arrivals)
                token_ids += event["tokens"]
        raise BenchmarkError(f"{self.program.name} ended a stream before its last event.")


@asynccontextmanager
async def start_llama(
    executable: Path, gguf: Path, threads: int, workloads: Sequence[Workload], configuration: str
) -> AsyncIterator[LlamaPeer]:
    unified = configuration == "unified"
    # A split cache gives each slot an equal share, which must hold the longest stream.
    context = max(
        (workload.streams if unified else _SLOTS)
        * (workload.stream_length // _CONTEXT_STEP + 1)
        * _CONTEXT_STEP
        for workload in (WARM_UP, *workloads)
    )
    name = f"{NAME} -kvu" if unified else NAME
    # Saving idle slots costs a copy. It pays only in a unified cache, which they then leave.
    cache = ["-kvu"] if unified else ["-no-kvu", "--cache-ram", "0"]
    flags = ["-fa", "on", "-np", _SLOTS, "-c", context, *cache]
    async with _start(name, executable, gguf, "--threads", threads, *flags) as peer:
        yield peer


async def cpu_features(executable: Path, gguf: Path) -> list[str]:
    """The vector instructions, and other options, that this build of llama.cpp uses."""
    # It names them only at a log level that is too wordy for a timed server.
    async with _start(NAME, executable, gguf, "-c", _CONTEXT_STEP, "-lv", 4) as peer:
        lines = [line for line in peer.program.log().splitlines() if "system_info" in line]
    if not lines:
        raise BenchmarkError("llama-server did not log which vector instructions it uses.")
    return re.findall(r"\b([A-Z][A-Z0-9_]*) = 1\b", lines[0])


@asynccontextmanager
async def _start(
    name: str, executable: Path, gguf: Path, *flags: object
) -> AsyncIterator[LlamaPeer]:
    port = free_port()
    command = [executable, "--model", gguf, "--host", LOOPBACK, "--port", port, "--device", "none"]
    # The server stops first, which frees any reader that still waits for it.
    with ThreadPoolExecutor(_SLOTS) as readers, running(name, [*command, *flags]) as program:
        peer = LlamaPeer(program, port, readers)
        await program.wait_until(peer.is_ready)
        yield peer
