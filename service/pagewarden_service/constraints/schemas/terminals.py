"""Regular languages as terminals of llguidance's Lark, which can be intersected and negated."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_BYTES = LLTokenizer("byte")
_LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)


@dataclass(frozen=True, slots=True)
class Terminal:
    name: str  # a hash of the body, so equal terminals are defined once
    body: str = field(compare=False)
    parts: tuple["Terminal", ...] = field(compare=False, repr=False)


def _define(body: str, *parts: Terminal) -> Terminal:
    return Terminal(
        "T" + hashlib.blake2b(body.encode(), digest_size=7).hexdigest().upper(), body, parts
    )


def _joined(operator: str, parts: tuple[Terminal, ...]) -> Terminal:
    if len(parts) == 1:
        return parts[0]
    return _define(operator.join(part.name for part in parts), *parts)


def regex(source: str) -> Terminal:
    """`source` is in Rust's syntax, with no bare slash."""
    return _define(f"/{source}/")


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def literal(*options: str) -> Terminal:
    return _define(" | ".join(map(lark_string, options))) if options else NOTHING


def sequence(*parts: Terminal) -> Terminal:
    if NOTHING in parts:
        return NOTHING
    return _joined(" ", tuple(part for part in parts if part != EMPTY) or (EMPTY,))


def either(*parts: Terminal) -> Terminal:
    options = tuple(part for part in dict.fromkeys(parts) if part != NOTHING)
    return _joined(" | ", options) if options else NOTHING


def both(*parts: Terminal) -> Terminal:
    return NOTHING if NOTHING in parts else _joined(" & ", tuple(dict.fromkeys(parts)))


def other_than(part: Terminal) -> Terminal:
    """Any other bytes, so it is of use only beside a terminal that keeps them well formed."""
    return _define(f"~{part.name}", part)


def quoted(part: Terminal) -> Terminal:
    return sequence(_QUOTE, part, _QUOTE)


NOTHING = regex(r"[a&&b]")
EMPTY = literal("")
_QUOTE = literal('"')


def definitions(terminals: Iterable[Terminal]) -> list[str]:
    """A line for each, and for all that they are made of."""
    lines: dict[str, str] = {}
    waiting = list(terminals)
    while waiting:
        if (terminal := waiting.pop()).name not in lines:
            lines[terminal.name] = f"{terminal.name}: {terminal.body}"
            waiting += terminal.parts
    return list(lines.values())


def matches(terminal: Terminal, text: str) -> bool:
    matcher, tokens = _matcher(terminal), [*f'"{text}"'.encode(), _BYTES.eos_token]
    return matcher is not None and matcher.validate_tokens(tokens) == len(tokens)


def is_empty(terminal: Terminal) -> bool:
    return terminal == NOTHING or _matcher(terminal) is None


class LibraryError(Exception):
    """llguidance's complaint about a terminal."""


@lru_cache(maxsize=64)
def _matcher(terminal: Terminal) -> LLMatcher | None:
    """None if nothing matches: llguidance allows no byte that does not lead to a match."""
    whole = quoted(terminal)
    grammar = "\n".join([f"start: {whole.name}", *definitions([whole])])
    matcher = LLMatcher(_BYTES, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    if not matcher.is_error():
        return matcher
    if "NoExtensionBias" in matcher.get_error():
        return None
    raise LibraryError(matcher.get_error())
