"""What a long chat computes, and what Score takes for more continuations.

A chat of 40 turns outgrows the window under each truncation. Its new tokens are those of the whole
chat, and its computed ones are those of its prompts that missed the cache, and of its answers. Then
one context is scored with one continuation and with four, in turn, each time from a cold cache.
"""

import time
import uuid
from typing import Literal

import click

from benchmarks.compare.throughput import in_turn
from benchmarks.harness.command import model_option, progress, run, threads_option
from benchmarks.harness.pagewarden_peer import start_pagewarden
from benchmarks.harness.prose import prose
from benchmarks.harness.table import spread, table
from pagewarden import AsyncClient

WINDOW = 1024
TURNS, QUESTION_TOKENS, ANSWER_TOKENS = 40, 64, 16
CONTEXT_TOKENS, CONTINUATION_TOKENS = 1000, 16
_Cut = Literal["drop_oldest_turns", "drop_oldest_turns_in_steps"]
_CUTS: tuple[_Cut, ...] = ("drop_oldest_turns", "drop_oldest_turns_in_steps")


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@click.option("--runs", type=click.IntRange(3, 100), default=7, help="The median is reported.")
def main(model: str, threads: int, runs: int) -> None:
    click.echo(run(_measure(model, threads, runs)))


async def _measure(model: str, threads: int, runs: int) -> str:
    async with start_pagewarden(model, threads, "--max-context", WINDOW) as peer:
        client, ids = peer.client, await peer.client.tokenize(prose())
        chats = [["Truncation", "New tokens", "Computed", "Ratio"]]
        for cut in _CUTS:
            new, computed = await _chat(client, ids, cut)
            chats.append([cut, str(new), str(computed), f"{computed / new:.2f}"])
            progress(cut)

        seconds: dict[int, list[float]] = {1: [], 4: []}
        for turn in range(runs):
            for count in in_turn(list(seconds), turn):
                seconds[count].append(await _score(client, ids, count))
    ratios = [four / one for one, four in zip(*seconds.values(), strict=True)]
    figures = [spread(each, ".2f") for each in (*seconds.values(), ratios)]
    scores = table([["One continuation", "Four", "Ratio, run by run"], figures])
    return f"{table(chats)}\n\nSeconds to score: median (lowest-highest).\n\n{scores}"


async def _chat(client: AsyncClient, ids: list[int], cut: _Cut) -> tuple[int, int]:
    chat, computed = [{"role": "system", "content": "Comment on each passage."}], 0
    for start in range(0, TURNS * QUESTION_TOKENS, QUESTION_TOKENS):
        passage = await client.detokenize(ids[start : start + QUESTION_TOKENS])
        chat.append({"role": "user", "content": passage})
        answer = await client.complete(
            chat=chat, truncation=cut, cache_salt=cut, max_tokens=ANSWER_TOKENS, temperature=0
        )
        chat.append({"role": "assistant", "content": answer.text})
        usage = answer.usage
        computed += usage.prompt_tokens - usage.cached_tokens + usage.completion_tokens
    return usage.truncated_tokens + usage.prompt_tokens + usage.completion_tokens, computed


async def _score(client: AsyncClient, ids: list[int], count: int) -> float:
    starts = [CONTEXT_TOKENS + index * CONTINUATION_TOKENS for index in range(count)]
    continuations = [ids[start : start + CONTINUATION_TOKENS] for start in starts]
    began = time.perf_counter()
    await client.score(
        prompt_ids=ids[:CONTEXT_TOKENS], continuations=continuations, cache_salt=uuid.uuid4().hex
    )
    return time.perf_counter() - began


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.conversations")
