"""Grammars, by llguidance. The server tries one and the worker follows it, in the same way."""

import time
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Every stream waits for a mask, and llguidance's own limits let an ambiguous grammar take a large
# part of a second for each. An ordinary one takes under a millisecond.
_CPU_SECONDS_FOR_A_MASK = 0.02
_CPU_SECONDS_IN_RESERVE = 1.0


@dataclass(frozen=True, slots=True)
class Vocabulary:
    tokenizer_json: str
    eos_ids: tuple[int, ...]  # what a grammar allows once it is satisfied


class Grammars:
    def __init__(self, vocabulary: Vocabulary) -> None:
        """Raises ValueError for a tokenizer that llguidance cannot read."""
        # Imported late: the engine also runs without it, such as in the GPU checks.
        import llguidance

        if not vocabulary.eos_ids:
            raise ValueError("the model has no end-of-sequence token")
        tokenizer = llguidance.LLTokenizer(
            vocabulary.tokenizer_json, eos_token=list(vocabulary.eos_ids)
        )
        limits = llguidance.LLParserLimits(verbose_errors=False)  # or they would quote the output
        self._new_matcher = partial(llguidance.LLMatcher, tokenizer, log_level=0, limits=limits)

    def matcher(self, grammar: str) -> "LLMatcher":
        """Never raises. A matcher that fails, now or later, says so in is_error()."""
        return self._new_matcher(grammar)


class Follower:
    """One choice's place in its grammar."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._reserve = _CPU_SECONDS_IN_RESERVE

    def mask(self) -> bytes | None:
        """A bit for each token that may come next, or None if the grammar failed or is too slow."""
        started = time.thread_time()
        bits = self._matcher.compute_bitmask()
        saved = _CPU_SECONDS_FOR_A_MASK - (time.thread_time() - started)
        self._reserve = min(self._reserve + saved, _CPU_SECONDS_IN_RESERVE)
        return None if self._reserve < 0 or self._matcher.is_error() else bits

    def advance(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
