"""What the benchmark needs from a server."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from benchmarks.processes import Program

REQUEST_TIMEOUT = 900  # seconds


@dataclass(frozen=True, slots=True)
class Answer:
    token_ids: list[int]  # llama-server leaves out a token that ends in mid-character
    prompt_tokens: int  # by the server's own count, like output_tokens
    output_tokens: int


class Peer(Protocol):
    @property
    def program(self) -> Program: ...

    async def generate(self, prompt: Sequence[int], max_tokens: int) -> Answer:
        """Streams a greedy answer to its end, ignoring end-of-sequence tokens."""
