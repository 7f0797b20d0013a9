"""`pagewarden serve`, called through the Python client."""

import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from benchmarks.peer import REQUEST_TIMEOUT, Answer
from benchmarks.processes import LOOPBACK, Program, free_port, running
from pagewarden import AsyncClient, TransportError

NAME = "pagewarden"


@dataclass(frozen=True, slots=True)
class PagewardenPeer:
    program: Program
    client: AsyncClient

    async def is_ready(self) -> bool:
        try:
            return await self.client.health(timeout=5)
        except TransportError:
            return False

    async def generate(self, prompt: Sequence[int], max_tokens: int) -> Answer:
        completion = await self.client.complete(
            prompt_ids=prompt,
            max_tokens=max_tokens,
            temperature=0,
            repetition_penalty=1,  # a model's generation_config.json may set another
            ignore_eos=True,
            max_queue_time=REQUEST_TIMEOUT,
            timeout=REQUEST_TIMEOUT,
        )
        (choice,) = completion.choices
        return Answer(choice.token_ids, choice.usage.prompt_tokens, len(choice.token_ids))


@asynccontextmanager
async def start_pagewarden(
    model: str, threads: int, *flags: object, env: Mapping[str, str] | None = None
) -> AsyncIterator[PagewardenPeer]:
    address = f"{LOOPBACK}:{free_port()}"
    command = [sys.executable, "-m", "pagewarden", "serve", "--model", model, "--listen", address]
    with running(NAME, [*command, "--device", "cpu", "--threads", threads, *flags], env) as program:
        async with AsyncClient(address) as client:
            peer = PagewardenPeer(program, client)
            await program.wait_until(peer.is_ready)
            yield peer
