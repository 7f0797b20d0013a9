"""Starts the servers, and times one run on one of them."""

import asyncio
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.pagewarden_peer import PagewardenPeer
from benchmarks.harness.processes import LOOPBACK, Program, free_port, running
from benchmarks.streams.client import exchange
from benchmarks.streams.stand_in import Activity, take_activity
from benchmarks.streams.vocabulary import WORD_IDS, word
from pagewarden import AsyncClient
from pagewarden.v1 import inference_pb2 as pb

PROMPT_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Run:
    tokens_a_second: float
    tokens_a_message: float
    server_microseconds: float  # of CPU time for each token, over all of the process's threads
    client_microseconds: float
    worker: Activity | None


@dataclass(frozen=True, slots=True)
class Server:
    program: Program
    port: int
    worker_log: Path | None

    def run(self, streams: int, tokens: int, rng: random.Random) -> Run:
        requests = [
            pb.GenerateRequest(
                prompt_ids=pb.TokenIds(ids=rng.choices(WORD_IDS, k=PROMPT_TOKENS)),
                max_tokens=tokens,
                ignore_eos=True,
            )
            for _ in range(streams)
        ]
        cpu_start = self._cpu_seconds()
        found = exchange(LOOPBACK, self.port, requests)
        cpu_seconds = self._cpu_seconds() - cpu_start
        for responses in found.responses:
            check_stream(self.program.name, responses, tokens)
        total = streams * tokens
        return Run(
            tokens_a_second=total / found.seconds,
            tokens_a_message=total / sum(map(len, found.responses)),
            server_microseconds=cpu_seconds / total * 1e6,
            client_microseconds=found.cpu_seconds / total * 1e6,
            worker=take_activity(self.worker_log) if self.worker_log else None,
        )

    def _cpu_seconds(self) -> float:
        times = psutil.Process(self.program.process.pid).cpu_times()
        return times.user + times.system


def check_stream(server: str, responses: list[pb.GenerateResponse], tokens: int) -> None:
    ids = [token for response in responses for token in response.token_ids]
    if len(ids) != tokens:
        raise BenchmarkError(f"A stream from {server} has {len(ids)} tokens, not {tokens}.")
    if "".join(response.text for response in responses) != "".join(map(word, ids)):
        raise BenchmarkError(f"A stream from {server} has text that is not its tokens'.")


@contextmanager
def start_bare() -> Iterator[Server]:
    port = free_port()
    command = [sys.executable, "-m", "benchmarks.streams.bare", f"{LOOPBACK}:{port}"]

    async def is_listening() -> bool:
        try:
            _, writer = await asyncio.open_connection(LOOPBACK, port)
        except ConnectionError:
            return False
        writer.close()
        return True

    with running("bare grpc.aio", command) as program:
        asyncio.run(program.wait_until(is_listening))
        yield Server(program, port, None)


@contextmanager
def start_with_stand_in(model: Path, streams: int, step_ms: int) -> Iterator[Server]:
    port, log = free_port(), model / f"waits-{step_ms}.log"
    address = f"{LOOPBACK}:{port}"
    command = [sys.executable, "-m", "benchmarks.streams.launcher", step_ms / 1000, log, "serve"]
    flags = ["--model", model, "--listen", address, "--max-running", streams]

    async def wait_until_ready(program: Program) -> None:
        async with AsyncClient(address) as client:
            await program.wait_until(PagewardenPeer(program, client).is_ready)

    with running(f"pagewarden, {step_ms} ms steps", [*command, *flags]) as program:
        asyncio.run(wait_until_ready(program))
        yield Server(program, port, log)
