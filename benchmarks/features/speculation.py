"""What --speculate gains where the answer copies from the prompt, and costs where it does not.

Servers with and without it take turns on the same chat requests, one at a time, with a cold prefix
cache. Any difference between their tokens ends the benchmark. Each run gives two ratios: for
decoding, from the first token to the last, and for the whole request, with its prefill.

Prompt lookup also gains when a model repeats itself, which small ones do. So each task states the
share of its output that ends a run of three tokens already seen, in the prompt or in the output.
Free text has another prompt in each run, and is measured both greedy and sampled.
"""

import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import mean

import click

from benchmarks.compare.report import cpu_name
from benchmarks.compare.throughput import in_turn
from benchmarks.harness.command import model_option, progress, run, some_of, threads_option
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.latency import decode_rate
from benchmarks.harness.pagewarden_peer import PagewardenPeer, start_pagewarden
from benchmarks.harness.peer import Answer
from benchmarks.harness.processes import wait_until_idle
from benchmarks.harness.saving import json_option, save
from benchmarks.harness.table import spread, table

_PASSAGE = (
    "The ferry leaves the north pier at seven, shortly after the bakery opens. Anna buys two rolls "
    "and a coffee, and finds a seat on the upper deck, out of the wind. The crossing takes forty "
    "minutes in calm weather. On the island, she walks up the hill to the school, where she has "
    "taught music for eleven years. In winter the last boat returns before dark, so choir practice "
    "is held at noon, and the children eat their lunch between songs."
)
_FREE_PROMPTS = (
    "Write a long story about a lighthouse keeper who finds a map.",
    "Explain in detail why the sky is blue and sunsets are red.",
    "Describe a walk through a busy market, in several paragraphs.",
    "Write an essay on how the printing press changed Europe.",
    "Give detailed advice to someone who wants to learn to cook.",
)
_RUN_LENGTH = 3  # tokens


@dataclass(frozen=True, slots=True)
class Task:
    prompts: Sequence[str]
    max_tokens: int
    temperature: float = 0


TASKS = {
    "copy": Task([f"Repeat this text exactly, word for word:\n\n{_PASSAGE}"], 128),
    "greedy": Task(_FREE_PROMPTS, 80),
    "sampled": Task(_FREE_PROMPTS, 80, temperature=0.8),
}


@dataclass(frozen=True, slots=True)
class Pair:
    """One request on both servers. A ratio is the speed with speculation over the speed without."""

    rate_without: float  # decoded tokens a second
    rate_with: float
    decode_ratio: float
    request_ratio: float
    repeated: float  # share of the output
    text: str


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@click.option("--speculate", type=click.IntRange(1), default=8, help="For the second server.")
@click.option("--draft-model", help="For the second server, in place of prompt lookup.")
@some_of("--tasks", TASKS, "What the model is asked for.")
@click.option("--runs", type=click.IntRange(1, 100), default=5, help="Of each task.")
@json_option
def main(
    model: str,
    threads: int,
    speculate: int,
    draft_model: str | None,
    tasks: list[str],
    runs: int,
    json_path: Path | None,
) -> None:
    flags = [f"--speculate={speculate}", *([f"--draft-model={draft_model}"] if draft_model else [])]
    results = run(_measure(model, threads, flags, tasks, runs))
    rows = [["Task", "Repeated", "Without", "With", "Decoding ratio", "Whole request's ratio"]]
    for name, pairs in results.items():
        rows.append(
            [
                name,
                f"{mean(pair.repeated for pair in pairs):.0%}",
                spread([pair.rate_without for pair in pairs], ".0f"),
                spread([pair.rate_with for pair in pairs], ".0f"),
                spread([pair.decode_ratio for pair in pairs], ".2f"),
                spread([pair.request_ratio for pair in pairs], ".2f"),
            ]
        )
    click.echo(
        f"Tokens a second without and with {' '.join(flags)}: median (lowest-highest) of "
        f"{runs}. The outputs were identical.\n\n{table(rows)}"
    )
    setup = {"model": model, "cpu": cpu_name(), "threads": threads, "flags": flags}
    figures = {name: [asdict(pair) for pair in pairs] for name, pairs in results.items()}
    save(json_path, {**setup, "tasks": figures})


def repeated_share(prompt: Sequence[int], output: Sequence[int]) -> float:
    tokens, seen, repeats = (*prompt, *output), set(), 0
    for end in range(_RUN_LENGTH, len(tokens) + 1):
        latest = tokens[end - _RUN_LENGTH : end]
        repeats += end > len(prompt) and latest in seen
        seen.add(latest)
    return repeats / len(output)


async def _measure(
    model: str, threads: int, drafting: list[str], tasks: list[str], runs: int
) -> dict[str, list[Pair]]:
    results: dict[str, list[Pair]] = {name: [] for name in tasks}
    async with AsyncExitStack() as stack:
        servers = [
            await stack.enter_async_context(start_pagewarden(model, threads, *flags))
            for flags in ([], drafting)
        ]
        for server in servers:
            await server.generate([0, 1] * 16, 16)  # a warm-up, with something to draft from
        for name in tasks:
            for turn in range(runs):
                pair = await compare(servers, TASKS[name], turn)
                results[name].append(pair)
                progress(f"{name} {turn + 1}/{runs}: {pair.decode_ratio:.2f}")
    return results


async def compare(servers: Sequence[PagewardenPeer], task: Task, turn: int) -> Pair:
    """The first server is the one without speculation."""
    client = servers[0].client
    content = task.prompts[turn % len(task.prompts)]
    prompt = await client.tokenize(chat=[{"role": "user", "content": content}])
    answers: dict[int, Answer] = {}
    for index in in_turn(range(2), turn):
        await wait_until_idle([server.program for server in servers])
        answers[index] = await servers[index].answer(
            prompt_ids=prompt,
            max_tokens=task.max_tokens,
            temperature=task.temperature,
            seed=turn,
            cache_salt=uuid.uuid4().hex,
        )
    plain, drafted = answers[0], answers[1]
    if plain.token_ids != drafted.token_ids:
        raise BenchmarkError(
            f"Speculation changed an answer from {plain.token_ids} to {drafted.token_ids}."
        )
    rates = decode_rate(plain.arrivals), decode_rate(drafted.arrivals)
    return Pair(
        *rates,
        decode_ratio=rates[1] / rates[0],
        request_ratio=plain.arrivals[-1].seconds / drafted.arrivals[-1].seconds,
        repeated=repeated_share(prompt, plain.token_ids),
        text=await client.detokenize(plain.token_ids),
    )


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.speculation")
