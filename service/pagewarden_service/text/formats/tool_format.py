"""What a tool format declares."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from pagewarden_service.text.formats.marker_tokens import MarkerTokens, Phrase
from pagewarden_service.text.formats.reader import Reader, Reading

JsonStarts = Mapping[str, Mapping[str | None, str]]  # by tool and key, for the "bare" notation


class ToolFormat:
    name: ClassVar[str]
    markers: ClassVar[tuple[str, ...]]
    needed_tokens: ClassVar[tuple[str, ...]] = ()  # the other markers may be text
    notation: ClassVar[str] = "json"  # of the arguments, as constraints.schemas.notations has it
    opener: ClassVar[str] = ""  # the marker before calls, if text may come before them
    text_may_follow: ClassVar[bool] = False

    def __init__(self, tokens: MarkerTokens) -> None:
        self._tokens = tokens

    @staticmethod
    def is_in(template: str) -> bool:
        """Whether a template writes calls this way, if no format before it in the list does."""
        raise NotImplementedError

    def openings(self, names: Sequence[str]) -> list[Phrase]:
        """What begins calls. Without an opener, it does so only at the start of the answer."""
        return [(self.opener,)]

    def grammar(self, names: Sequence[str], most: int | None) -> list[str]:
        """Lark for the rule `calls`: what follows the opener, or without one the whole of them.

        The rule arguments_N is given for the Nth name.
        """
        raise NotImplementedError

    def read_calls(self, reader: Reader, opening: str, json_starts: JsonStarts) -> Reading[None]:
        """Reads on from one opening, which is known to be followed by what the grammar allows."""
        raise NotImplementedError

    def _any_call(self, names: Sequence[str], head: str, *then: str) -> str:
        """One of the tools: the head with its name in place of NAME, more Lark, its arguments."""
        calls = (
            " ".join([self._tokens.lark(head.replace("NAME", name)), *then, f"arguments_{index}"])
            for index, name in enumerate(names)
        )
        return f"({' | '.join(calls)})"


def series(joint: str, most: int | None) -> str:
    """Lark for at least one of the rule `call`."""
    return "call" if most == 1 else f"call ({joint} call){{0,{most - 1 if most else ''}}}"
