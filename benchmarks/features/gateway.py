"""What the HTTP gateway costs. One server is called over gRPC and through a gateway, in turn.

- first: the time to the first token of a 16-token prompt, on an open connection.
- batch: the batch workload, with the gateway on the same cores as the model.
- streams: 256 chats from the stand-in worker. With steps of 0 ms, an event has many tokens. Steps
  of 20 ms allow 12,800 tokens a second, and most come alone. The gateway is pinned to one core,
  and the server, the worker and this client share the others.

The HTTP client only collects bytes, and every reply is checked after the clock stops.
"""

import asyncio
import json
import os
import random
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import psutil

from benchmarks.compare.report import cpu_name
from benchmarks.compare.throughput import in_turn, run_once
from benchmarks.harness.command import model_option, progress, run, some_of, threads_option
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.pagewarden_peer import start_pagewarden
from benchmarks.harness.peer import Answer, Arrival, Peer
from benchmarks.harness.processes import LOOPBACK, Program, free_port, is_listening, running
from benchmarks.harness.random_weights import write_random_checkpoint
from benchmarks.harness.table import spread, table
from benchmarks.harness.workloads import WARM_UP, WORKLOADS
from benchmarks.streams.servers import start_with_stand_in
from benchmarks.streams.vocabulary import WORD_IDS, word, write_tokenizer

_GREEDY = {"temperature": 0, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_FIRST_TOKENS = 200
_STREAMS, _STREAM_TOKENS = 256, 256
_STEPS_MS = (0, 20)
_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True, slots=True)
class Streamed:
    data: bytes
    first_seconds: float

    def chunks(self) -> list[dict[str, Any]]:
        lines = [line[6:] for line in self.data.split(b"\n") if line.startswith(b"data: ")]
        if not lines or lines.pop() != b"[DONE]":
            raise BenchmarkError(f"A stream ended with {self.data[-300:]!r}.")
        return [json.loads(line) for line in lines]


@dataclass(frozen=True, slots=True)
class GatewayPeer:
    program: Program
    port: int
    idle: list[_Connection] = field(default_factory=list)

    async def stream(self, path: str, **fields: Any) -> Streamed:
        connection = (
            self.idle.pop() if self.idle else await asyncio.open_connection(LOOPBACK, self.port)
        )
        (reader, writer), sent = connection, time.perf_counter()
        fields |= {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
        body = json.dumps(fields | _GREEDY)
        writer.write(
            f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        if b" 200 " not in (head := await reader.readuntil(b"\r\n\r\n")):
            raise BenchmarkError(f"The gateway answered {head.splitlines()[0]!r}.")
        first = await reader.readuntil(b"\n\n")
        first_seconds = time.perf_counter() - sent
        data = bytearray(first)
        while not data.endswith(b"\r\n0\r\n\r\n"):
            if not (more := await reader.read(2**20)):
                raise BenchmarkError("The gateway closed a connection.")
            data += more
        self.idle.append(connection)
        return Streamed(bytes(data), first_seconds)

    async def generate(
        self, prompt: Sequence[int], max_tokens: int, top_p: float | None = None
    ) -> Answer:
        streamed = await self.stream("/v1/completions", prompt=prompt, max_tokens=max_tokens)
        usage, arrivals = streamed.chunks()[-1]["usage"], [Arrival(streamed.first_seconds, 1)]
        return Answer([], usage["prompt_tokens"], None, usage["completion_tokens"], arrivals)


@asynccontextmanager
async def start_gateway(server: str) -> AsyncIterator[GatewayPeer]:
    port = free_port()
    flags = ["--server", server, "--listen", f"{LOOPBACK}:{port}"]
    with running("the gateway", [sys.executable, "-m", "pagewarden", "gateway", *flags]) as program:
        await program.wait_until(partial(is_listening, port))
        peer = GatewayPeer(program, port)
        try:
            yield peer
        finally:
            for _, writer in peer.idle:
                writer.close()


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@some_of("--parts", ["first", "batch", "streams"], "What to measure.")
@click.option("--runs", type=click.IntRange(3, 100), default=10, help="Of batch, each way.")
def main(model: str, threads: int, parts: list[str], runs: int) -> None:
    click.echo(f"On {cpu_name()}: median (lowest-highest).\n")
    if {"first", "batch"} & {*parts}:
        run(_with_a_model(model, threads, parts, runs))
    if "streams" in parts:
        click.echo(_with_the_stand_in())


def _with_the_stand_in() -> str:
    rows = [["Step", "Tokens a second", "Tokens an event", "Gateway CPU, µs a token", "An event"]]
    cores = psutil.Process().cpu_affinity()
    with tempfile.TemporaryDirectory(prefix="pagewarden-") as name:
        write_random_checkpoint(folder := Path(name), "tiny", "cpu")
        write_tokenizer(folder)
        (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
        for step_ms in _STEPS_MS:
            with start_with_stand_in(folder, _STREAMS, step_ms) as server:
                rows.append([f"{step_ms} ms", *run(_streams(server.program, server.port, cores))])
    return table(rows)


async def _with_a_model(model: str, threads: int, parts: Sequence[str], runs: int) -> None:
    async with start_pagewarden(model, threads) as direct:
        [address] = await direct.client.replicas()
        async with start_gateway(address) as gateway:
            vocab_size, rng = (await direct.client.model_info()).vocab_size, random.Random(0)
            peers: list[Peer] = [direct, gateway]
            for peer in peers:
                await run_once(peer, WARM_UP, WARM_UP.draw_prompts(rng, vocab_size))
            if "first" in parts:
                click.echo(await _first_tokens(peers, vocab_size, rng))
            if "batch" in parts:
                click.echo(await _batch(peers, vocab_size, rng, runs))


async def _first_tokens(peers: Sequence[Peer], vocab_size: int, rng: random.Random) -> str:
    times: list[list[float]] = [[], []]
    for turn in range(_FIRST_TOKENS):
        for index in in_turn([0, 1], turn):
            answer = await peers[index].generate(rng.choices(range(vocab_size), k=16), 1)
            times[index].append(1000 * answer.arrivals[0].seconds)
    added = median(http - grpc for grpc, http in zip(*times, strict=True))
    rows = [
        ["", "First token, ms"],
        ["gRPC", spread(times[0], ".1f")],
        ["HTTP", spread(times[1], ".1f")],
    ]
    return f"{table(rows)}\n\nAdded, as the median of {_FIRST_TOKENS} pairs: {added:.2f} ms.\n"


async def _batch(peers: Sequence[Peer], vocab_size: int, rng: random.Random, runs: int) -> str:
    workload, gateway = WORKLOADS["batch"], peers[1].program
    rates: list[list[float]] = [[], []]
    cpu_before = gateway.cpu_seconds()
    for turn in range(runs):
        for index in in_turn([0, 1], turn):
            prompts = workload.draw_prompts(rng, vocab_size)
            rates[index].append(await run_once(peers[index], workload, prompts))
        progress(f"{turn + 1}/{runs}: gRPC {rates[0][-1]:.1f}, HTTP {rates[1][-1]:.1f}")
    cpu = (gateway.cpu_seconds() - cpu_before) / (runs * workload.counted_tokens)
    ratios = [http / grpc for grpc, http in zip(*rates, strict=True)]
    rows = [
        ["", "batch, tokens a second"],
        ["gRPC", spread(rates[0], ".0f")],
        ["HTTP", spread(rates[1], ".0f")],
    ]
    return (
        f"{table(rows)}\n\nHTTP over gRPC, run by run: {spread(ratios, '.3f')}. "
        f"The gateway's CPU time: {cpu * 1e6:.0f} µs a token.\n"
    )


async def _streams(server: Program, port: int, cores: Sequence[int]) -> list[str]:
    own, *others = cores
    rng, tokens = random.Random(0), _STREAMS * _STREAM_TOKENS
    psutil.Process().cpu_affinity([own])  # for the gateway's every thread to inherit
    async with start_gateway(f"{LOOPBACK}:{port}") as gateway:
        for process in [
            psutil.Process(),
            psutil.Process(server.process.pid),
            *server.descendants(),
        ]:
            for thread in process.threads():
                os.sched_setaffinity(thread.id, others or [own])

        def chat() -> Any:
            message = {"role": "user", "content": "".join(map(word, rng.choices(WORD_IDS, k=4)))}
            return gateway.stream(
                "/v1/chat/completions", messages=[message], max_tokens=_STREAM_TOKENS
            )

        figures = []
        for _ in range(4):
            cpu, start = gateway.program.cpu_seconds(), time.perf_counter()
            replies = await asyncio.gather(*(chat() for _ in range(_STREAMS)))
            seconds, cpu = time.perf_counter() - start, gateway.program.cpu_seconds() - cpu
            events = sum(map(_count_events, replies))
            figures.append(
                (tokens / seconds, tokens / events, cpu / tokens * 1e6, cpu / events * 1e6)
            )
    rates, *rest = zip(*figures[1:], strict=True)  # the first warms up
    return [spread(rates, ",.0f"), *(spread(each, ".1f") for each in rest)]


def _count_events(reply: Streamed) -> int:
    texts = [c["delta"].get("content") for chunk in reply.chunks() for c in chunk["choices"]]
    if (words := len("".join(filter(None, texts)).split())) != _STREAM_TOKENS:
        raise BenchmarkError(f"A stream has {words} tokens, not {_STREAM_TOKENS}.")
    return sum(map(bool, texts))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.gateway")
