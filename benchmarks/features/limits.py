"""The server process's memory with every limit reached at once, under a cap. Linux only.

The queue is filled with the heaviest requests that it takes, and connections and health watches are
opened until they are refused. Then floods begin, from the last limit on a request's path to the
first, each once the one before is being refused, and all run on together for a fixed time. The cap
is RLIMIT_DATA, which counts all writable memory, resident or not. The run fails if the server ends
or logs an incident, or if a limit was not reached.
"""

import asyncio
import re
import resource
import socket
from collections import Counter
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click
import grpc
import psutil
from google.protobuf.duration_pb2 import Duration
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from benchmarks.harness.command import model_option, progress, run
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.pagewarden_peer import PagewardenPeer, start_pagewarden
from benchmarks.harness.processes import LOOPBACK
from benchmarks.harness.table import table
from pagewarden.v1 import inference_pb2 as pb
from pagewarden_service import limits

_MIB = 2**20
_GENERATE, _TOKENIZE, _DETOKENIZE = (
    f"/pagewarden.v1.InferenceService/{name}" for name in ("Generate", "Tokenize", "Detokenize")
)
_WATCH = "/grpc.health.v1.Health/Watch"
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
_CHANNEL_OPTIONS = [
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.http2.bdp_probe", 0),  # so that a reply that is not read stays in the server
    ("grpc.enable_retries", 0),
]
_REFUSALS = {
    "The queue": "the queue is full",
    "Open calls": "Too many calls",
    "Unread replies": "large replies",
    "Compiling": "are waiting to be compiled",
    "Tokenizing": "are waiting to be tokenized",
    "Parsing": "are waiting to be read",
    "Slow uploads": "too long to arrive",
    "Uploads": "are waiting to be received",
}
_PATIENCE = 90  # seconds, for a limit to be reached


class _Flood(NamedTuple):
    limit: str
    method: str
    request: Message | None  # None opens calls, and sends nothing
    callers: int


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@click.option("--cap-mib", type=click.IntRange(256), default=3072)
@click.option("--seconds", type=click.IntRange(10, 600), default=20, help="With every flood.")
def main(model: str, cap_mib: int, seconds: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    click.echo(run(_measure(model, cap_mib * _MIB, seconds)))


class _Callers:
    """Calls that run until the end, or again and again, and a count of how they ended."""

    def __init__(self, address: str, stack: AsyncExitStack) -> None:
        self.endings: Counter[str] = Counter()
        self._address = address
        self._stack = stack

    async def connect(self) -> grpc.aio.Channel:
        channel = grpc.aio.insecure_channel(self._address, _CHANNEL_OPTIONS)
        await self._stack.enter_async_context(channel)
        await channel.channel_ready()
        return channel

    def start(self, channel: grpc.aio.Channel, flood: _Flood, *, again: bool) -> None:
        data = None if flood.request is None else flood.request.SerializeToString()
        begin: Any = (channel.stream_stream if data is None else channel.unary_stream)(flood.method)

        async def call() -> None:
            while True:
                stream = begin(data)
                self.endings[await stream.details()] += 1  # without reading
                if not again:
                    return
                await asyncio.sleep(2)

        for _ in range(flood.callers):
            self._stack.callback(asyncio.create_task(call()).cancel)

    def refusals(self, limit: str) -> int:
        return sum(count for ending, count in self.endings.items() if _REFUSALS[limit] in ending)

    async def reach(self, limit: str) -> None:
        """Waits for one more refusal."""
        before = self.refusals(limit)
        for _ in range(10 * _PATIENCE):
            await asyncio.sleep(0.1)
            if self.refusals(limit) > before:
                progress(f"Reached: {limit}")
                return
        raise BenchmarkError(f"This limit was not reached: {limit}. Calls ended so: {self.endings}")


async def _measure(model: str, cap: int, seconds: int) -> str:
    async with AsyncExitStack() as stack:
        server = await stack.enter_async_context(start_pagewarden(model, 1, "--cache-pages", 1024))
        pid, [port] = server.program.process.pid, _listening_ports(server)
        await server.client.complete("Hi", choice=["a"], max_tokens=1)  # starts the checker
        idle = _status_bytes(pid, "VmRSS")
        resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))

        callers = _Callers(f"{LOOPBACK}:{port}", stack)
        floods = [(await callers.connect(), each) for each in await _floods(server)]
        watchers = [await callers.connect() for _ in range(2)]
        await _fill_queue(server, callers)
        for channel in watchers:
            watches = _Flood("Open calls", _WATCH, Empty(), limits.SPARE_CALLS * 3 // 5)
            callers.start(channel, watches, again=False)
        await callers.reach("Open calls")
        for _ in range(limits.MAX_CONNECTIONS):
            connection = stack.enter_context(socket.create_connection((LOOPBACK, port)))
            with suppress(ConnectionError):
                connection.sendall(_HTTP2_GREETING)
        for channel, flood in floods:
            callers.start(channel, flood, again=True)
            await callers.reach(flood.limit)
        await asyncio.sleep(seconds)

        if server.program.process.poll() is not None or '"incident"' in server.program.log():
            raise BenchmarkError(f"The server failed:\n{server.program.log()[-2000:]}")
        peak = _status_bytes(pid, "VmHWM")
    rows = [["Limit", "Refusals"], *([each, f"{callers.refusals(each):,}"] for each in _REFUSALS)]
    return (
        f"{table(rows)}\n\nResident: {idle // _MIB} MiB idle, and {peak // _MIB} MiB at the peak, "
        f"under a cap of {cap // _MIB} MiB."
    )


async def _fill_queue(server: PagewardenPeer, callers: _Callers) -> None:
    """Each takes the whole pool, so that one runs, and its client reads none of its scores."""
    info, channel = await server.client.model_info(), await callers.connect()
    ids = pb.TokenIds(ids=[5] * info.context_window)
    request = pb.GenerateRequest(
        prompt_ids=ids,
        guidance=pb.Guidance(scale=2, negative_ids=ids),
        truncation=pb.TRUNCATION_KEEP_END,
        ignore_eos=True,
        logprobs=limits.MAX_LOGPROBS,
        stop=[f"\U0001f642{index:01020}" for index in range(limits.MAX_STOP_STRINGS)],
        stop_token_ids=range(1000, 1000 + limits.MAX_STOP_TOKEN_IDS),
        sampling=pb.Sampling(logit_bias=dict.fromkeys(range(limits.MAX_LOGIT_BIAS_ENTRIES), 1)),
    )
    request.max_queue_time.FromSeconds(limits.MAX_QUEUE_SECONDS)
    flood = _Flood("The queue", _GENERATE, request, info.limits.max_queue + info.limits.max_running)
    callers.start(channel, flood, again=False)
    await callers.reach(flood.limit)


async def _floods(server: PagewardenPeer) -> list[_Flood]:
    rule = await server.client.tokenize("-" * 4096)
    words = "\U0001f642" + "7 " * (limits.MAX_PROMPT_BYTES // 2 - 2)  # a token for each byte
    options = pb.Choice(options=[f"{index:063}" for index in range(limits.MAX_CHOICE_OPTIONS)])
    choice = pb.Constraint(choice=options)
    empty_messages = pb.Chat.FromString(b"\n\0" * (limits.MAX_REQUEST_BYTES // 2 - 8))
    roles = pb.Chat(messages=[pb.ChatMessage(role="r" * 64)] * limits.MAX_CHAT_MESSAGES)
    patient = partial(pb.GenerateRequest, max_queue_time=Duration(seconds=limits.MAX_QUEUE_SECONDS))
    small = patient(prompt=words[: limits.LARGE_TEXT_BYTES - 4])
    return [
        _Flood(
            "Unread replies", _DETOKENIZE, pb.DetokenizeRequest(token_ids=[rule[0]] * 2**17), 16
        ),
        _Flood("Compiling", _GENERATE, patient(prompt="Hi", constraint=choice), 128),
        _Flood("Tokenizing", _TOKENIZE, pb.TokenizeRequest(prompt=words), 10),
        _Flood("Tokenizing", _GENERATE, patient(chat=roles), 8),
        _Flood("Tokenizing", _GENERATE, small, 500),
        _Flood("Parsing", _GENERATE, patient(chat=empty_messages), 12),
        _Flood("Parsing", _GENERATE, patient(prompt="x" * (limits.MAX_REQUEST_BYTES - 64)), 48),
        _Flood("Parsing", _GENERATE, small, 1000),
        _Flood("Uploads", _GENERATE, None, 2200),
    ]


def _listening_ports(server: PagewardenPeer) -> list[int]:
    connections = psutil.Process(server.program.process.pid).net_connections()
    return [each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN]


def _status_bytes(pid: int, name: str) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    (kibibytes,) = re.findall(rf"^{name}:\s*(\d+) kB", status, re.MULTILINE)
    return int(kibibytes) * 1024


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.limits")
