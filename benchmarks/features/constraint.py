"""What a JSON Schema costs in decode speed.

One server answers the same prompts with and without the schema, in turn, for the same number of
tokens. The schema asks for more records than the budget holds, so no answer ends early. A stream's
rate runs from its first token to its last.
"""

import asyncio
from statistics import mean
from typing import Any

import click

from benchmarks.compare.throughput import in_turn
from benchmarks.harness.command import model_option, progress, run, threads_option
from benchmarks.harness.latency import decode_rate
from benchmarks.harness.pagewarden_peer import PagewardenPeer, start_pagewarden
from benchmarks.harness.table import spread, table

TOKENS = 64
STREAMS = (1, 16)
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "job": {"type": "string"}}
SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {
        "type": "object",
        "properties": _PERSON,
        "required": list(_PERSON),
        "additionalProperties": False,
    },
}
_OPTIONS: tuple[dict[str, Any], ...] = ({"ignore_eos": True}, {"json_schema": SCHEMA})


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@click.option("--runs", type=click.IntRange(3, 100), default=7, help="The median is reported.")
def main(model: str, threads: int, runs: int) -> None:
    click.echo(run(_compare(model, threads, runs)))


async def _compare(model: str, threads: int, runs: int) -> str:
    rows = [["Streams", "Free", "With a schema", "Ratio, run by run"]]
    async with start_pagewarden(model, threads) as peer:
        await _rate(peer, 1, 0, _OPTIONS[1])  # a warm-up
        for streams in STREAMS:
            rates: list[list[float]] = [[], []]
            for turn in range(runs):
                for index in in_turn(range(2), turn):
                    rates[index].append(await _rate(peer, streams, turn, _OPTIONS[index]))
                progress(f"{streams} streams, {turn + 1}/{runs}")
            ratios = [bound / free for free, bound in zip(*rates, strict=True)]
            figures = [spread(each, ".0f") for each in rates]
            rows.append([str(streams), *figures, spread(ratios, ".2f")])
    return f"Decoded tokens a second: median (lowest-highest).\n\n{table(rows)}"


async def _rate(peer: PagewardenPeer, streams: int, turn: int, options: dict[str, Any]) -> float:
    chat = [{"role": "user", "content": "List twenty people as JSON, with name, age and job."}]
    answers = await asyncio.gather(
        *(
            peer.answer(chat=chat, max_tokens=TOKENS, seed=turn * streams + index, **options)
            for index in range(streams)
        )
    )
    return streams * mean(decode_rate(answer.arrivals) for answer in answers)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.features.constraint")
