"""What each contender is asked to do."""

import random
from dataclasses import dataclass
from typing import Protocol

FEW_STREAMS = 4
MANY_STREAMS = 128
PREFILL_CONTEXTS = 4  # the prefill's prompt is as long as this many contexts
SETTLING_STEPS = 4  # decoded before the clock starts
TIMED_STEPS = 48


class Contender(Protocol):
    description: str

    def decode_seconds(self, prompts: list[list[int]]) -> float:
        """The time of TIMED_STEPS steps, each of which gives every prompt one token."""

    def prefill_seconds(self, prompt: list[int]) -> float:
        """The time until the first token is on the host."""


@dataclass(frozen=True, slots=True)
class Figures:
    """Each list has an entry for each run."""

    description: str
    few_ms_a_token: list[float]
    many_tokens_a_second: list[float]
    prefill_tokens_a_second: list[float]


def measure(contender: Contender, vocab_size: int, context: int, runs: int) -> Figures:
    rng = random.Random(0)

    def draw(length: int) -> list[int]:
        return rng.choices(range(vocab_size), k=length)

    def step_seconds(streams: int) -> float:
        return contender.decode_seconds([draw(context) for _ in range(streams)]) / TIMED_STEPS

    length = PREFILL_CONTEXTS * context
    # The first run is dropped: it compiles and tunes kernels for the shapes that the rest use.
    few = [1000 * step_seconds(FEW_STREAMS) for _ in range(1 + runs)]
    many = [MANY_STREAMS / step_seconds(MANY_STREAMS) for _ in range(1 + runs)]
    prefill = [length / contender.prefill_seconds(draw(length)) for _ in range(1 + runs)]
    return Figures(contender.description, few[1:], many[1:], prefill[1:])
