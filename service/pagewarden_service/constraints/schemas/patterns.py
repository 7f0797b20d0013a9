"""Strings as they are spelled between JSON's quotes, and ECMAScript patterns over them.

A string has one spelling here, the one of json.dumps. So a declared key cannot pass as another,
and what holds of a spelling holds of the string.
"""

import json
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from pagewarden_service.constraints.schemas import terminals as t
from pagewarden_service.constraints.schemas.terminals import Terminal

_ESCAPED = [*map(chr, range(32)), '"', "\\"]
_ANY = r'(?:[^"\\\x00-\x1F]|\\["\\bfnrt]|\\u00(?:0[0-7bef]|1[0-9a-f]))'
# What a model may write of its own accord. llguidance has precomputed masks for this first class.
_FREE = r'(?:[^"\\\x00-\x1F\x7F]|\\["\\bfnrt])'
_ANYTHING, _SOMETHING = t.regex(f"{_ANY}*"), t.regex(f"{_ANY}+")
# After a match. llguidance sees at once that nothing escapes this, where _ANYTHING needs a search.
_ANY_BYTES = t.other_than(t.NOTHING)

_CLASSES = {
    "d": "0-9",
    "w": "0-9A-Za-z_",
    "s": r"\t-\r\p{Zs}\x{2028}\x{2029}\x{FEFF}",
}
_CONTROLS = dict(zip("0abtnvfr", "\0\a\b\t\n\v\f\r", strict=True))
_CODE_POINT = r"\\(?:x(H{2})|u(H{4})|[xu]\{(H{1,5}|10H{4})\})".replace("H", "[0-9A-Fa-f]")
_MOST_REPEATS = 2**31 - 2


class UnsupportedPatternError(Exception):
    """Holds the end of a sentence about the pattern."""


def spelling(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def one_of(texts: tuple[str, ...]) -> Terminal:
    return t.literal(*map(spelling, texts))


def any_text(least: int, most: int | None) -> Terminal:
    return t.regex(_ANY + repeats(least, most))


def free_text(least: int, most: int | None) -> Terminal:
    return t.regex(_FREE + repeats(least, most))


def repeats(least: int, most: int | None) -> str:
    return f"{{{least},{'' if most is None else min(most, _MOST_REPEATS)}}}"


@lru_cache(maxsize=256)
def search(pattern: str) -> Terminal:
    """Of well-formed spellings, it matches those in which the pattern is found."""
    found = _as_step(_Parser(pattern).whole())(_Rest(_ANY_BYTES, _ANY_BYTES))
    if found.at_start == found.later:
        return t.sequence(_ANYTHING, found.later)
    return t.either(found.at_start, t.sequence(_SOMETHING, found.later))


class _Rest(NamedTuple):
    """What may follow a place in the pattern, up to the string's end. Only ^ makes two of it."""

    at_start: Terminal
    later: Terminal


_Step = Callable[[_Rest], _Rest]
_Part = str | _Step  # a regex, unless it has an anchor or a look-ahead in it


def _as_step(part: _Part) -> _Step:
    return partial(_consume, t.regex(part) if part else t.EMPTY) if isinstance(part, str) else part


def _consume(piece: Terminal, rest: _Rest) -> _Rest:
    later = t.sequence(piece, rest.later)
    if rest.at_start == rest.later or not t.matches(piece, ""):
        return _Rest(later, later)
    return _Rest(t.either(rest.at_start, t.sequence(t.both(piece, _SOMETHING), rest.later)), later)


def _start(rest: _Rest) -> _Rest:
    return _Rest(rest.at_start, t.NOTHING)


def _end(rest: _Rest) -> _Rest:
    return _Rest(*(t.EMPTY if t.matches(each, "") else t.NOTHING for each in rest))


def _look_ahead(inner: _Step, negative: bool, rest: _Rest) -> _Rest:
    seen = inner(_Rest(_ANY_BYTES, _ANY_BYTES))
    return _Rest(*map(t.both, rest, map(t.other_than, seen) if negative else seen))


def _in_turn(parts: list[_Part], rest: _Rest) -> _Rest:
    for part in reversed(parts):
        rest = _as_step(part)(rest)
    return rest


def _any_of(parts: list[_Part], rest: _Rest) -> _Rest:
    return _Rest(*map(t.either, *(_as_step(part)(rest) for part in parts)))


@lru_cache(maxsize=1024)
def _spelled(members: str, ignore_case: bool) -> str:
    """The regex for one character of a class, escaped where JSON escapes it."""
    flag = "i" if ignore_case else ""
    raw = t.regex(f"(?{flag}:{members})")
    escapes = [re.escape(spelling(each)) for each in _ESCAPED if t.matches(raw, each)]
    plain = rf'(?{flag}:[{members}&&[^"\\\x00-\x1F]])'
    return f"(?:{'|'.join([plain, *escapes])})"


def _code(character: str) -> str:
    return rf"\x{{{ord(character):X}}}"


class _Parser:
    """Also takes what Rust and Python add and ECMAScript gives no other meaning, such as (?i)."""

    def __init__(self, pattern: str) -> None:
        self._pattern, self._at = pattern, 0
        self._flags: set[str] = set()

    def whole(self) -> _Part:
        part = self._alternatives()
        if self._at < len(self._pattern):
            raise UnsupportedPatternError("has a ) that closes nothing")
        return part

    def _take(self, expected: str) -> re.Match[str] | None:
        if found := re.compile(expected, re.DOTALL).match(self._pattern, self._at):
            self._at = found.end()
        return found

    def _alternatives(self) -> _Part:
        parts = [self._sequence()]
        while self._take(r"\|"):
            parts.append(self._sequence())
        plain = [part for part in parts if isinstance(part, str)]
        return f"(?:{'|'.join(plain)})" if plain == parts else partial(_any_of, parts)

    def _sequence(self) -> _Part:
        parts: list[_Part] = []
        while self._pattern[self._at : self._at + 1] not in ("", "|", ")"):
            part = self._repeated(self._atom())
            if isinstance(part, str) and parts and isinstance(parts[-1], str):
                parts[-1] += part
            else:
                parts.append(part)
        return partial(_in_turn, parts) if len(parts) > 1 else parts[0] if parts else ""

    def _repeated(self, part: _Part) -> _Part:
        if not (found := self._take(r"([*+?]|\{[0-9]+(?:,[0-9]*)?\})\??")):
            return part
        if isinstance(part, str):
            return f"(?:{part}){found[1]}"
        if found[1] != "?":
            raise UnsupportedPatternError("repeats an anchor or a look-ahead")
        return partial(_any_of, [part, ""])

    def _atom(self) -> _Part:
        if self._take(r"\^|\\A"):
            return _start
        if self._take(r"\$|\\[zZ]"):
            return _end
        if found := self._take(r"\(\?<[=!]|\\[1-9bBk]|[*+?]|\{,[0-9]+\}"):
            raise UnsupportedPatternError(f"has {found[0]} where it cannot be followed")
        if self._take(r"\("):
            return self._group()
        if self._take(r"\["):
            members = self._class()
        elif self._take(r"\."):
            members = r"[\s\S]" if "s" in self._flags else r"[^\n\r\x{2028}\x{2029}]"
        elif len(members := self._member()) == 1:
            if "i" not in self._flags:
                return "".join(c if c.isalnum() else _code(c) for c in spelling(members))
            members = _code(members)
        return _spelled(members, "i" in self._flags)

    def _group(self) -> _Part:
        outer, look = set(self._flags), self._take(r"\?[=!]")
        if not look and (flags := self._take(r"\?([isu]*)(?:-([is]+))?([:)])")):
            self._flags = (outer | set(flags[1])) - set(flags[2] or "")
            if flags[3] == ")":
                return ""
        elif not look and not self._take(r"\?P?<\w+>") and (kind := self._take(r"\?.?")):
            raise UnsupportedPatternError(f"has ({kind[0]}, which cannot be followed")
        inner = self._alternatives()
        if not self._take(r"\)"):
            raise UnsupportedPatternError("has a ( that is never closed")
        self._flags = outer
        return partial(_look_ahead, _as_step(inner), look[0] == "?!") if look else inner

    def _class(self) -> str:
        negation, members = "^" if self._take(r"\^") else "", ""
        while not self._take(r"\]"):
            first = posix[0] if (posix := self._take(r"\[:\^?[a-z]+:\]")) else self._member()
            members += _code(first) if len(first) == 1 else first
            if len(first) == 1 and self._take(r"-(?!\]|\\[dwspDWSP])"):
                members += "-" + _code(self._member())
        return f"[{negation}{members or 'a&&b'}]"

    def _member(self) -> str:
        """One character, or a class in Rust's syntax."""
        if found := self._take(r"\\([dwsDWS])"):
            return f"[{'^' * found[1].isupper()}{_CLASSES[found[1].lower()]}]"
        if found := self._take(r"\\[pP](?:\{[\w= ]+\}|[A-Z])"):
            return found[0]
        if found := self._take(r"(?i:\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})"):
            return str(json.loads(f'"{found[0].lower()}"'))
        if found := self._take(_CODE_POINT):
            return chr(int(found[found.lastindex or 0], 16))
        if found := self._take(r"\\c([A-Za-z])"):
            return chr(ord(found[1]) % 32)
        if found := self._take(r"\\([abtnvfr]|0(?![0-9]))"):
            return _CONTROLS[found[1]]
        if found := self._take(r"\\([^0-9A-Za-z])|([^\\])"):
            return found[1] or found[2]
        if found := self._take(r"\\."):
            raise UnsupportedPatternError(f"has the unknown escape {found[0]}")
        raise UnsupportedPatternError("ends inside an escape or a class")
