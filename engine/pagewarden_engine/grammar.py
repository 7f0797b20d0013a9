"""Grammars, by llguidance. The server tries one and the worker follows it, in the same way."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher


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
