"""What twelve ten-turn chats compute on three real replicas, with and without affinity.

A turn computes the tokens of its prompt that missed the cache, and those of its answer. Each row
starts from a cold cache. The last row kills a replica after the fifth turn.
"""

import asyncio
import random
from collections.abc import Callable
from contextlib import AsyncExitStack

import click

from benchmarks.harness.command import model_option, progress, run
from benchmarks.harness.pagewarden_peer import start_pagewarden
from benchmarks.harness.prose import prose
from benchmarks.harness.table import table
from pagewarden import AsyncClient

REPLICAS, CHATS, TURNS = 3, 12, 10
QUESTION_TOKENS, ANSWER_TOKENS = 32, 16
CACHE_PAGES = 512  # so that one replica holds every chat


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
def main(model: str) -> None:
    click.echo(run(_measure(model)))


async def _measure(model: str) -> str:
    async with AsyncExitStack() as stack:
        peers = [
            await stack.enter_async_context(
                start_pagewarden(model, 1, "--cache-pages", CACHE_PAGES)
            )
            for _ in range(REPLICAS)
        ]
        addresses = [address for peer in peers for address in await peer.client.replicas()]
        fleet = await stack.enter_async_context(AsyncClient(addresses))
        computed = {
            "One replica": await _chat(peers[0].client, "alone"),
            "Three, without affinity": await _chat(fleet, "without", affinity=""),
            "Three, with it": await _chat(fleet, "with"),
            "Three, with it, and one killed": await _chat(
                fleet, "killed", halfway=peers[-1].program.process.kill
            ),
        }
    rows = [
        [name, f"{tokens:,}", f"{tokens / computed['One replica']:.2f}"]
        for name, tokens in computed.items()
    ]
    return table([["Replicas", "Tokens computed", "Ratio"], *rows])


async def _chat(
    client: AsyncClient,
    salt: str,
    affinity: str | None = None,
    halfway: Callable[[], None] = lambda: None,
) -> int:
    progress(f"Chatting: {salt}")
    ids = await client.tokenize(prose())
    chats: list[list[dict[str, str]]] = [[] for _ in range(CHATS)]

    async def take_turn(number: int, turn: int) -> int:
        start = (number * TURNS + turn) * QUESTION_TOKENS
        question = await client.detokenize(ids[start : start + QUESTION_TOKENS])
        chats[number].append({"role": "user", "content": question})
        answer = await client.complete(
            chat=chats[number],
            affinity=affinity,
            cache_salt=salt,
            max_tokens=ANSWER_TOKENS,
            temperature=0,
        )
        chats[number].append({"role": "assistant", "content": answer.text})
        usage = answer.usage
        return usage.prompt_tokens - usage.cached_tokens + usage.completion_tokens

    computed, rng = 0, random.Random(0)
    for turn in range(TURNS):
        if turn == TURNS // 2:
            halfway()
        order = rng.sample(range(CHATS), CHATS)  # or a plain rotation could pass for affinity
        computed += sum(await asyncio.gather(*(take_turn(number, turn) for number in order)))
    return computed


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.affinity")
