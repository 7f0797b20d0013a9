"""Time to the first token and between tokens, as a client sees them.

A message may carry several tokens, which must flatter neither figure. So for the median, the
tokens of a message share the wait for it equally, and the 99th percentile is over whole waits.
A percentile is the nearest rank: of fewer than 100 samples, the 99th is the largest.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Self

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.peer import Arrival


@dataclass(frozen=True, slots=True)
class Latency:
    """In seconds. The last two are None if no stream had a second message."""

    first_median: float
    first_p99: float
    between_median: float | None
    between_p99: float | None

    @classmethod
    def of(cls, streams: Sequence[Sequence[Arrival]]) -> Self:
        firsts = [stream[0].seconds for stream in streams]
        waits = [
            (later.seconds - earlier.seconds, later.tokens)
            for stream in streams
            for earlier, later in pairwise(stream)
        ]
        if not waits:
            return cls(median(firsts), _p99(firsts), None, None)
        shares = [wait / tokens for wait, tokens in waits for _ in range(tokens)]
        return cls(median(firsts), _p99(firsts), median(shares), _p99([wait for wait, _ in waits]))


def decode_rate(stream: Sequence[Arrival]) -> float:
    """Tokens a second from the first message to the last, which leaves out the prefill."""
    first, *rest = stream
    if not rest:
        raise BenchmarkError("An answer came in one message, so it has no decode rate.")
    return sum(each.tokens for each in rest) / (rest[-1].seconds - first.seconds)


def _p99(samples: Sequence[float]) -> float:
    return sorted(samples)[math.ceil(len(samples) * 99 / 100) - 1]
