"""The perplexity of real text from prompt_logprobs, beside that of transformers in float32.

The text is prose from Python's language reference, and by default fills the context window. It goes
through the server's API. The worker's memory is read meanwhile, because the logits of a whole
window would take gigabytes if they were held at once.
"""

import asyncio
import math
from statistics import mean

import click
import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness.command import model_option, progress, run, threads_option
from benchmarks.harness.pagewarden_peer import start_pagewarden
from benchmarks.harness.prose import prose

_ORACLE_CHUNK = 512  # tokens; it bounds the oracle's own logits


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@click.option("--tokens", type=click.IntRange(2), help="Fewer than the whole window.")
def main(model: str, threads: int, tokens: int | None) -> None:
    ids, logprobs, growth = run(_score(model, threads, tokens))
    progress("Running transformers")
    torch.set_num_threads(threads)
    ours, theirs = math.exp(-mean(logprobs)), math.exp(-mean(_oracle_logprobs(model, ids)))
    click.echo(
        f"Over {len(ids):,} tokens: {ours:.4f}, and transformers {theirs:.4f}, "
        f"a difference of {abs(ours / theirs - 1):.4%}.\n"
        f"The worker grew by at most {growth / 2**20:.0f} MiB, with the prompt's own pages."
    )


async def _score(model: str, threads: int, most: int | None) -> tuple[list[int], list[float], int]:
    async with start_pagewarden(model, threads) as peer:
        window = (await peer.client.model_info()).context_window
        ids = (await peer.client.tokenize(prose()))[: min(most or window, window - 1)]
        [worker] = peer.program.descendants()
        before = peak = worker.memory_info().rss
        scoring = asyncio.create_task(
            peer.client.complete(prompt_ids=ids, prompt_logprobs=True, max_tokens=1)
        )
        while not (await asyncio.wait([scoring], timeout=0.02))[0]:
            peak = max(peak, worker.memory_info().rss)
    return ids, [entry.logprob for entry in scoring.result().prompt_logprobs], peak - before


@torch.no_grad()
def _oracle_logprobs(model: str, ids: list[int]) -> list[float]:
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    inputs, targets = torch.tensor([ids[:-1]]), torch.tensor(ids[1:])
    logprobs, cache = [], None
    for start in range(0, len(targets), _ORACLE_CHUNK):
        part = slice(start, start + _ORACLE_CHUNK)
        output = oracle(inputs[:, part], past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        logprobs += output.logits[0].log_softmax(1).gather(1, targets[part, None])[:, 0].tolist()
    return logprobs


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.quality.perplexity")
