"""Whether sampled calls fit their schemas, and what offering tools costs in decode speed.

For the cost, one server gets the same prompt in turn as a chat with tools and as bare ids, which no
grammar follows. The rate is taken while all the streams are decoding.
"""

import asyncio
from collections import Counter
from typing import Any

import click
import jsonschema

from benchmarks.compare.throughput import in_turn
from benchmarks.harness.command import flags_option, progress, run, some_of, threads_option
from benchmarks.harness.latency import decode_rate
from benchmarks.harness.pagewarden_peer import PagewardenPeer, start_pagewarden
from benchmarks.harness.peer import REQUEST_TIMEOUT
from benchmarks.harness.table import spread, table
from pagewarden import Completion, FinishReason

STREAMS = 16
TOKENS = 32
_PROPERTIES: dict[str, dict[str, Any]] = {
    "get_weather": {"city": {"type": "string", "maxLength": 20}, "unit": {"enum": ["C", "F"]}},
    "book_table": {
        "day": {"type": "string", "format": "date"},
        "guests": {"type": "integer", "minimum": 1, "maximum": 8},
    },
    "add": {"numbers": {"type": "array", "items": {"type": "number"}, "maxItems": 3}},
}
SCHEMAS = {
    name: {"type": "object", "properties": properties, "required": list(properties)}
    for name, properties in _PROPERTIES.items()
}
TOOLS = [{"name": name, "parameters": schema, "strict": True} for name, schema in SCHEMAS.items()]
_QUESTIONS = (
    "How warm is it in Oslo?",
    "Book a table for twelve on 3 May 2027.",
    "What is 1.5 plus 27?",
    "Tell me a joke.",
)


@click.command(help=__doc__, context_settings={"show_default": True})
@click.option("--model", default="ibm-granite/granite-4.0-350m", help="One that calls tools.")
@threads_option
@flags_option
@some_of("--parts", ("validity", "cost"), "What to measure.")
@click.option("--requests", type=click.IntRange(1), default=200, help="For validity.")
@click.option("--runs", type=click.IntRange(3, 100), default=9, help="The median is reported.")
def main(
    model: str, threads: int, flags: list[str], parts: list[str], requests: int, runs: int
) -> None:
    async def measure() -> None:
        async with start_pagewarden(model, threads, *flags) as peer:
            if "validity" in parts:
                click.echo(await _validity(peer, requests))
            if "cost" in parts:
                click.echo(await _cost(peer, runs))

    run(measure())


async def _validity(peer: PagewardenPeer, requests: int) -> str:
    places = asyncio.Semaphore(2 * STREAMS)

    async def ask(seed: int) -> Completion:
        async with places:
            return await peer.client.complete(
                chat=[{"role": "user", "content": _QUESTIONS[seed % len(_QUESTIONS)]}],
                tools=TOOLS,
                tool_choice="required",
                temperature=1.5,
                seed=seed,
                max_tokens=96,
                max_queue_time=REQUEST_TIMEOUT,
            )

    counts = Counter(
        {"Requests": requests, "Ended with TOOL_CALLS": 0, "Their calls": 0, "Valid": 0}
    )
    for answer in await asyncio.gather(*map(ask, range(requests))):
        if answer.finish_reason == FinishReason.FINISH_REASON_TOOL_CALLS:
            counts["Ended with TOOL_CALLS"] += 1
            counts["Their calls"] += len(answer.tool_calls)
            counts["Valid"] += sum(
                _is_valid(call.name, call.arguments) for call in answer.tool_calls
            )
    return table([list(counts), list(map(str, counts.values()))])


def _is_valid(name: str, arguments: dict[str, Any]) -> bool:
    kind = jsonschema.Draft202012Validator
    return name in SCHEMAS and kind(SCHEMAS[name], format_checker=kind.FORMAT_CHECKER).is_valid(
        arguments
    )


async def _cost(peer: PagewardenPeer, runs: int) -> str:
    rows = [["The model writes", "Bare ids", "With tools", "Ratio, run by run"]]
    for what, question, choice in (
        ("Text", "Write a long story about a lighthouse keeper. Use no tool.", "auto"),
        ("A call", _QUESTIONS[1], "required"),
    ):
        chat = [{"role": "user", "content": question}]
        ids = await peer.client.tokenize(chat=chat, tools=TOOLS)
        both: tuple[dict[str, Any], ...] = (
            {"prompt_ids": ids},
            {"chat": chat, "tools": TOOLS, "tool_choice": choice},
        )
        await _rate(peer, both[1])  # a warm-up, which also caches the prompt
        rates: list[list[float]] = [[], []]
        for turn in range(runs):
            for index in in_turn(range(2), turn):
                rates[index].append(await _rate(peer, both[index]))
            progress(f"{what}, {turn + 1}/{runs}")
        ratios = [offered / bare for bare, offered in zip(*rates, strict=True)]
        rows.append([what, *(spread(each, ".0f") for each in rates), spread(ratios, ".2f")])
    return (
        f"Decoded tokens a second at {STREAMS} streams: median (lowest-highest).\n\n{table(rows)}"
    )


async def _rate(peer: PagewardenPeer, options: dict[str, Any]) -> float:
    answers = await asyncio.gather(
        *(peer.answer(max_tokens=TOKENS, temperature=0, **options) for _ in range(STREAMS))
    )
    # The streams were sent together, and each step gives every one a token.
    start = max(answer.arrivals[0].seconds for answer in answers)
    end = min(answer.arrivals[-1].seconds for answer in answers)
    together = [each for each in answers[0].arrivals if start <= each.seconds <= end]
    return STREAMS * decode_rate(together)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.tools")
