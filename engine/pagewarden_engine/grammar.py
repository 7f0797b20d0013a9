"""Grammars, by llguidance. The server tries one and the worker follows it, in the same way."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Lark's strings, regexes and comments, and in the group a token given by its name or its id.
_LEXEMES = re.compile(
    r""""(?:\\.|[^"\\\n])*+"?|(?:#|//).*+|/(?:\\[\s\S]|[^/\\])*+/?|(<[^<>\s]++>)"""
)


@dataclass(frozen=True, slots=True)
class Vocabulary:
    tokenizer_json: str
    eos_ids: tuple[int, ...]  # what a grammar allows once it is satisfied
    marker_ids: frozenset[int] = frozenset()  # those that set calls and reasoning apart


class Grammars:
    """Indexes the vocabulary at first use, which takes time and memory that many never need."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def factory_for(self, grammar: str) -> "Callable[[str], LLMatcher]":
        """What makes this grammar's matchers. Raises ValueError for an unusable tokenizer.

        An added token such as <think> is the text that it spells, unless the grammar names tokens:
        then it is a marker that no text matches. A matcher that fails says so in is_error().

        A list of grammars, in JSON, is that of a whole reply. Its markers are the vocabulary's.
        """
        if grammar.startswith("{"):
            return self._for_replies
        names_tokens = any(match[1] for match in _LEXEMES.finditer(grammar))
        return self._with_markers if names_tokens else self._with_text

    @cached_property
    def _with_markers(self) -> "Callable[[str], LLMatcher]":
        return self._index(self._vocabulary.tokenizer_json)

    @cached_property
    def _with_text(self) -> "Callable[[str], LLMatcher]":
        return self._index(_with_only(frozenset(), self._vocabulary))

    @cached_property
    def _for_replies(self) -> "Callable[[str], LLMatcher]":
        return self._index(_with_only(self._vocabulary.marker_ids, self._vocabulary))

    def _index(self, tokenizer_json: str) -> "Callable[[str], LLMatcher]":
        import llguidance

        if not self._vocabulary.eos_ids:
            raise ValueError("the model has no end-of-sequence token")
        tokenizer = llguidance.LLTokenizer(tokenizer_json, eos_token=[*self._vocabulary.eos_ids])
        limits = llguidance.LLParserLimits(verbose_errors=False)  # or they would quote the output
        return partial(llguidance.LLMatcher, tokenizer, log_level=0, limits=limits)


def _with_only(markers: frozenset[int], vocabulary: Vocabulary) -> str:
    """Makes the added tokens that are neither special nor among these markers into plain ones.

    llguidance would take those in angle brackets for special, and misread others' non-ASCII text.
    """
    from tokenizers.pre_tokenizers import ByteLevel

    spec = json.loads(vocabulary.tokenizer_json)
    ids, kept = spec["model"]["vocab"], []
    is_byte_level = "ByteLevel" in json.dumps(spec["decoder"])
    speller = ByteLevel(add_prefix_space=False, use_regex=False)
    for token in spec["added_tokens"]:
        text, token_id = token["content"], token["id"]
        token["special"] |= token_id in markers
        spelling = speller.pre_tokenize_str(text)[0][0] if is_byte_level else text
        is_text = not token["special"] and token_id not in vocabulary.eos_ids
        can_move = isinstance(ids, dict) and (spelling == text or ids.get(text) != token_id)
        if not (is_text and can_move and ids.setdefault(spelling, token_id) == token_id):
            kept.append(token)
            if isinstance(ids, dict):  # or the library would number it anew, after those that moved
                ids.setdefault(text, token_id)
    return json.dumps(spec | {"added_tokens": kept})
