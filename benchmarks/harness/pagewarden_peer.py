"""`pagewarden serve`, called through the Python client."""

import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from typing import Unpack

from benchmarks.harness.peer import REQUEST_TIMEOUT, Answer, Arrival
from benchmarks.harness.processes import LOOPBACK, Program, free_port, is_listening, running
from pagewarden import AsyncClient, GenerateOptions, TransportError

NAME = "pagewarden"


@dataclass(frozen=True, slots=True)
class PagewardenPeer:
    program: Program
    client: AsyncClient
    address: str = ""

    async def is_ready(self) -> bool:
        try:
            return await self.client.health(timeout=5)
        except TransportError:
            return False

    async def generate(
        self, prompt: Sequence[int], max_tokens: int, top_p: float | None = None
    ) -> Answer:
        return await self.answer(
            prompt_ids=prompt,
            max_tokens=max_tokens,
            temperature=0 if top_p is None else 1,
            top_p=top_p or 1,
            # A model's generation_config.json may set others.
            top_k=0,
            min_p=0,
            repetition_penalty=1,
            ignore_eos=True,
            max_queue_time=REQUEST_TIMEOUT,
        )

    async def answer(self, **options: Unpack[GenerateOptions]) -> Answer:
        """Streams a request for one choice to its end."""
        token_ids: list[int] = []
        arrivals = []
        sent = time.perf_counter()
        async with self.client.generate(timeout=REQUEST_TIMEOUT, **options) as stream:
            async for message in stream:
                if message.token_ids:
                    arrivals.append(Arrival(time.perf_counter() - sent, len(message.token_ids)))
                    token_ids += message.token_ids
        usage = message.usage
        return Answer(token_ids, usage.prompt_tokens, usage.cached_tokens, len(token_ids), arrivals)


@asynccontextmanager
async def start_pagewarden(
    model: str,
    threads: int,
    *flags: object,
    env: Mapping[str, str] | None = None,
    name: str = NAME,
    python: str = sys.executable,
) -> AsyncIterator[PagewardenPeer]:
    port = free_port()
    address = f"{LOOPBACK}:{port}"
    command = [python, "-m", "pagewarden", "serve", "--model", model, "--listen", address]
    with running(name, [*command, "--device", "cpu", "--threads", threads, *flags], env) as program:
        # A channel that was refused backs off for a second or more, and starts are timed.
        await program.wait_until(partial(is_listening, port))
        async with AsyncClient(address) as client:
            peer = PagewardenPeer(program, client, address)
            await program.wait_until(peer.is_ready)
            yield peer
