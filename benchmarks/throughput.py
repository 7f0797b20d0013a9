"""Times the servers on the same prompts, in turn."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence

from benchmarks.errors import BenchmarkError
from benchmarks.peer import Peer
from benchmarks.processes import wait_until_idle
from benchmarks.workloads import WARM_UP, Workload

Rates = dict[str, dict[str, list[float]]]  # workload, then server: tokens a second in each run

# A trained model is sure of what follows, so rounding cannot change the greedy tokens, and it has
# to look back by position, so a wrong RoPE order does.
SENTENCE = (
    "The quick brown fox jumps over the lazy dog by the old mill on the river. "
    "The quick brown fox jumps over the lazy dog by the old mill on the river. The quick brown"
)
_SENTENCE_OUTPUT = 12


async def check_agreement(ours: Peer, others: Sequence[Peer], sentence: Sequence[int]) -> None:
    """A rate means nothing unless every server runs the same model."""
    expected = (await ours.generate(sentence, _SENTENCE_OUTPUT)).token_ids
    for peer in others:
        found = (await peer.generate(sentence, _SENTENCE_OUTPUT)).token_ids
        if found != expected:
            raise BenchmarkError(
                f"{peer.program.name} continues a sentence with {found}, "
                f"and {ours.program.name} with {expected}."
            )


async def measure_rates(
    peers: Sequence[Peer],
    workloads: Sequence[Workload],
    *,
    runs: int,
    vocab_size: int,
    progress: Callable[[str], None],
) -> Rates:
    rng = random.Random(0)
    for peer in peers:
        await run_once(peer, WARM_UP, WARM_UP.draw_prompts(rng, vocab_size))

    rates: Rates = {}
    for workload in workloads:
        rates[workload.name] = {peer.program.name: [] for peer in peers}
        for run in range(runs):
            prompts = workload.draw_prompts(rng, vocab_size)
            # A machine's speed drifts, so the servers alternate, and each gets to go first.
            first = run % len(peers)
            for peer in [*peers[first:], *peers[:first]]:
                await wait_until_idle([each.program for each in peers])
                rate = await run_once(peer, workload, prompts)
                rates[workload.name][peer.program.name].append(rate)
                progress(f"{workload.name} {run + 1}/{runs}, {peer.program.name}: {rate:.1f}")
    return rates


async def run_once(peer: Peer, workload: Workload, prompts: Sequence[Sequence[int]]) -> float:
    """Returns the counted tokens a second, from the first request to the last answer's end."""
    start = time.perf_counter()
    answers = await asyncio.gather(*(peer.generate(each, workload.output) for each in prompts))
    seconds = time.perf_counter() - start
    for prompt, answer in zip(prompts, answers, strict=True):
        if (answer.prompt_tokens, answer.output_tokens) != (len(prompt), workload.output):
            raise BenchmarkError(
                f"In {workload.name}, {peer.program.name} read {answer.prompt_tokens} tokens and "
                f"wrote {answer.output_tokens}, not {len(prompt)} and {workload.output}."
            )
    return workload.counted_tokens / seconds
