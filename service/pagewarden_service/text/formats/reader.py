"""Lets a parser be written as if the whole reply were there. It yields to wait for more."""

import json
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")
Reading: TypeAlias = Generator[None, None, _T]
Sink = Callable[[str], object]


@dataclass(slots=True)
class CallPiece:
    index: int
    name: str = ""  # in a call's first piece
    arguments: str = ""


@dataclass(slots=True)
class News:
    text: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)


def discard(text: str) -> None:
    """The sink for what is only layout."""


class Reader:
    """What has come and is not yet parsed, and what is parsed and not yet taken."""

    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False
        self.news = News()
        self.calls = 0  # that have begun

    def begin_call(self, name: str) -> None:
        self.news.calls.append(CallPiece(self.calls, name))
        self.calls += 1

    def add_arguments(self, text: str) -> None:
        if not text:
            return
        if not self.news.calls:
            self.news.calls.append(CallPiece(self.calls - 1))
        self.news.calls[-1].arguments += text

    def add_raw_string(self, text: str) -> None:
        """Part of a string in the arguments, which the model writes with no escapes."""
        self.add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def take(self, *options: str) -> Reading[str]:
        """Reads the first of these that comes next, or else nothing."""
        for option in options:
            while len(self.unread) < len(option) and option.startswith(self.unread):
                if self.has_ended:
                    break
                yield
            if self.unread.startswith(option):
                return self.read(len(option))
        return ""

    def until(self, *ends: str, sink: Sink = discard, is_text: bool = False) -> Reading[str]:
        """Passes all before the earliest of the ends to the sink, as it comes. Reads that end.

        If the reply stops at what could begin an end, that is passed on only if it `is_text`.
        """
        pattern = re.compile("|".join(map(re.escape, ends)) or "(?!)")
        while not (found := pattern.search(self.unread)):
            held = max((_overlap(self.unread, end) for end in ends), default=0)
            sink(self.read(len(self.unread) - (0 if self.has_ended and is_text else held)))
            yield
        sink(self.read(found.start()))
        return self.read(len(found[0]))

    def word(self, *ends: str) -> Reading[str]:
        """All before the earliest of the ends, which stays unread."""
        pieces: list[str] = []
        end = yield from self.until(*ends, sink=pieces.append)
        self.unread = end + self.unread
        return "".join(pieces)

    def character(self) -> Reading[str]:
        while not self.unread:
            yield
        return self.read(1)

    def json_arguments(self) -> Reading[None]:
        """Passes on one JSON object."""
        depth, in_string = 0, False
        while True:
            char = yield from self.character()
            self.add_arguments(char)
            if char == "\\":
                self.add_arguments((yield from self.character()))
            elif char == '"':
                in_string = not in_string
            elif char in "{}" and not in_string:
                depth += 1 if char == "{" else -1
                if not depth:
                    return

    def named_json(self) -> Reading[None]:
        """A call as {"name": ..., "arguments": ...}, up to the end of its arguments."""
        yield from self.until('"name": "')
        self.begin_call((yield from self.word('"')))
        yield from self.until('"arguments": ')
        yield from self.json_arguments()

    def read(self, count: int) -> str:
        text, self.unread = self.unread[:count], self.unread[count:]
        return text


def _overlap(text: str, end: str) -> int:
    """The length of the longest start of `end` that the text ends with."""
    return next((size for size in range(len(end) - 1, 0, -1) if text.endswith(end[:size])), 0)
