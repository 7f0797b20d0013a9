"""What the benchmark needs from a server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from benchmarks.harness.processes import Program

REQUEST_TIMEOUT = 900  # seconds


class Arrival(NamedTuple):
    """A message that carried tokens."""

    seconds: float  # since the request was sent
    tokens: int


@dataclass(frozen=True, slots=True)
class Answer:
    token_ids: list[int]  # llama-server leaves out a token that ends in mid-character
    prompt_tokens: int  # by the server's own count, like the next two
    cached_tokens: int | None  # OpenVINO does not say
    output_tokens: int
    arrivals: list[Arrival]


class Peer(Protocol):
    @property
    def program(self) -> Program: ...

    async def generate(
        self, prompt: Sequence[int], max_tokens: int, top_p: float | None = None
    ) -> Answer:
        """Streams an answer to its end, ignoring end-of-sequence tokens.

        It is greedy, or else sampled at a temperature of 1 with no filter but top_p.
        """
