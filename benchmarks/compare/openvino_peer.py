"""OpenVINO GenAI, in a process and an environment of its own."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.compare import openvino_server
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.peer import REQUEST_TIMEOUT, Answer, Arrival
from benchmarks.harness.processes import LOOPBACK, Program, free_port, is_listening, running
from benchmarks.harness.workloads import WARM_UP, Workload

NAME = "OpenVINO"
# The most tokens in a step: its default, and enough to read any prompt but `long`'s at once.
CONFIGURATIONS = ("256", "2048")


class CannotLoadError(BenchmarkError):
    """OpenVINO reads only a few of GGUF's types."""


@dataclass(frozen=True, slots=True)
class OpenVinoPeer:
    program: Program
    port: int

    async def generate(
        self, prompt: Sequence[int], max_tokens: int, top_p: float | None = None
    ) -> Answer:
        request: dict[str, object] = {"prompt": prompt, "max_new_tokens": max_tokens}
        if top_p is not None:
            request |= {"do_sample": True, "temperature": 1.0, "top_p": top_p}
        token_ids: list[int] = []
        arrivals = []
        sent = time.perf_counter()
        try:
            reader, writer = await asyncio.open_connection(LOOPBACK, self.port)
            with closing(writer):
                writer.write(f"{json.dumps(request)}\n".encode())
                async with asyncio.timeout(REQUEST_TIMEOUT):
                    async for line in reader:
                        if new := json.loads(line):
                            arrivals.append(Arrival(time.perf_counter() - sent, len(new)))
                            token_ids += new
        except OSError as error:
            raise BenchmarkError(f"{self.program.name} did not answer: {error}") from None
        return Answer(token_ids, len(prompt), None, len(token_ids), arrivals)


@asynccontextmanager
async def start_openvino(
    python: Path, gguf: Path, threads: int, workloads: Sequence[Workload], step_tokens: str
) -> AsyncIterator[OpenVinoPeer]:
    port = free_port()
    blocks = 2 * max(
        each.streams * (each.stream_length // openvino_server.BLOCK + 1)
        for each in (WARM_UP, *workloads)
    )
    command = [python, "-I", openvino_server.__file__, gguf, port, threads, step_tokens, blocks]
    with running(f"{NAME} {step_tokens}", command) as program:
        try:
            await program.wait_until(partial(is_listening, port))
        except BenchmarkError:
            if program.process.returncode == openvino_server.CANNOT_LOAD:
                cause = program.log().splitlines()[-1]
                raise CannotLoadError(f"{NAME} cannot load {gguf.name}: {cause}") from None
            raise
        yield OpenVinoPeer(program, port)
