"""The Harmony of gpt-oss: one call, as a message whose header names the tool.

<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}<|call|>
"""

from collections.abc import Sequence

from pagewarden_service.text.formats.marker_tokens import Phrase
from pagewarden_service.text.formats.reader import Reader, Reading
from pagewarden_service.text.formats.tool_format import JsonStarts, ToolFormat

_CHANNEL, _CONSTRAIN, _MESSAGE = "<|channel|>", "<|constrain|>", "<|message|>"
_TO = " to=functions."
_CHANNELS = ("commentary", "analysis")  # the second is not meant for calls, but the models use it


class Harmony(ToolFormat):
    name = "harmony"
    markers = (_CHANNEL, _CONSTRAIN, _MESSAGE)
    needed_tokens = markers

    @staticmethod
    def is_in(template: str) -> bool:
        return "<|channel|>commentary" in template

    def openings(self, names: Sequence[str]) -> list[Phrase]:
        return [(_TO,), *((_CHANNEL, channel + _TO) for channel in _CHANNELS)]

    def grammar(self, names: Sequence[str], most: int | None) -> list[str]:
        """<|call|> is an end-of-sequence token."""
        lark = self._tokens.lark
        kind = f'(" json" | " code" | " "? {lark(_CONSTRAIN, "json")})?'
        return [
            f"calls: {self._any_call(names, _TO + 'NAME', 'channel', 'kind')}"
            f" | channel {self._any_call(names, _TO + 'NAME', 'kind')}",
            f"channel: {lark(_CHANNEL)} ({' | '.join(map(lark, _CHANNELS))})",
            f"kind: {kind} {lark(_MESSAGE)}",
        ]

    def read_calls(self, reader: Reader, opening: str, json_starts: JsonStarts) -> Reading[None]:
        reader.begin_call((yield from reader.word(" ", *map(self._tokens.read, self.markers))))
        yield from reader.until(self._tokens.read(_MESSAGE))
        yield from reader.json_arguments()
