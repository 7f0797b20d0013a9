"""Times the servers on the same prompts, in turn."""

import asyncio
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.latency import decode_rate
from benchmarks.harness.peer import Arrival, Peer
from benchmarks.harness.processes import wait_until_idle
from benchmarks.harness.workloads import WARM_UP, Workload

_T = TypeVar("_T")


@dataclass(frozen=True, slots=True)
class Run:
    rate: float  # counted tokens a second
    streams: list[list[Arrival]]


Runs = dict[str, dict[str, list[Run]]]  # by workload, then by server


async def measure(
    peers: Sequence[Peer],
    workloads: Sequence[Workload],
    *,
    runs: int,
    vocab_size: int,
    progress: Callable[[str], None],
) -> Runs:
    rng = random.Random(0)
    for peer in peers:
        await run_once(peer, WARM_UP, WARM_UP.draw_prompts(rng, vocab_size))

    results: Runs = {}
    for workload in workloads:
        results[workload.name] = {peer.program.name: [] for peer in peers}
        prompts = workload.draw_prompts(rng, vocab_size)
        if workload.decode_only:
            for peer in peers:
                progress(f"{workload.name}, {peer.program.name}: reading the prompt")
                await asyncio.gather(*(peer.generate(each, 1) for each in prompts))
        for turn in range(runs):
            for peer in in_turn(peers, turn):
                await wait_until_idle([each.program for each in peers])
                run = await _run(peer, workload, prompts)
                results[workload.name][peer.program.name].append(run)
                progress(f"{workload.name} {turn + 1}/{runs}, {peer.program.name}: {run.rate:.1f}")
            if not workload.decode_only:
                prompts = workload.draw_prompts(rng, vocab_size)
    return results


def in_turn(contenders: Sequence[_T], turn: int) -> list[_T]:
    """A machine's speed drifts, so contenders alternate, and each gets to go first."""
    first = turn % len(contenders)
    return [*contenders[first:], *contenders[:first]]


async def run_once(peer: Peer, workload: Workload, prompts: Sequence[Sequence[int]]) -> float:
    """Returns the counted tokens a second."""
    return (await _run(peer, workload, prompts)).rate


async def _run(peer: Peer, workload: Workload, prompts: Sequence[Sequence[int]]) -> Run:
    start = time.perf_counter()
    answers = await asyncio.gather(
        *(peer.generate(each, workload.output, workload.top_p) for each in prompts)
    )
    seconds = time.perf_counter() - start
    for prompt, answer in zip(prompts, answers, strict=True):
        if (answer.prompt_tokens, answer.output_tokens) != (len(prompt), workload.output):
            raise BenchmarkError(
                f"In {workload.name}, {peer.program.name} read {answer.prompt_tokens} tokens and "
                f"wrote {answer.output_tokens}, not {len(prompt)} and {workload.output}."
            )
        if workload.decode_only and answer.cached_tokens == 0:
            raise BenchmarkError(f"In {workload.name}, {peer.program.name} read the prompt again.")
    streams = [answer.arrivals for answer in answers]
    if workload.decode_only:
        return Run(sum(map(decode_rate, streams)), streams)
    return Run(workload.counted_tokens / seconds, streams)
