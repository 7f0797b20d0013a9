"""The calls of Gemma 4, with bare keys, and strings that stand unescaped between two tokens.

<|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|>
"""

from collections.abc import Sequence

from pagewarden_service.text.formats.reader import Reader, Reading
from pagewarden_service.text.formats.tool_format import JsonStarts, ToolFormat, series

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'


class Gemma4(ToolFormat):
    name = "gemma4"
    markers = (_OPEN, _CLOSE, _QUOTE)
    needed_tokens = (_QUOTE,)  # as text, it could stand inside a string
    notation = "gemma"
    opener = _OPEN

    @staticmethod
    def is_in(template: str) -> bool:
        return _OPEN in template

    def grammar(self, names: Sequence[str], most: int | None) -> list[str]:
        lark = self._tokens.lark
        return [
            "calls: " + series(lark(_OPEN), most),
            f"call: {self._any_call(names, 'call:NAME')} {lark(_CLOSE)}",
            f"quote: {lark(_QUOTE)}",
        ]

    def read_calls(self, reader: Reader, opening: str, json_starts: JsonStarts) -> Reading[None]:
        yield from reader.until("call:")
        reader.begin_call((yield from reader.word("{")))
        quote, close = self._tokens.read(_QUOTE), self._tokens.read(_CLOSE)
        brackets: list[str] = []  # that are open
        is_key = False
        while True:
            char = yield from reader.character()
            if char == quote or (is_key and char != "}"):
                reader.add_arguments('"' if char == quote else f'"{char}')
                end = quote if char == quote else ":"
                yield from reader.until(end, sink=reader.add_raw_string)
                reader.add_arguments('"' if char == quote else '": ')
            else:
                reader.add_arguments(f"{char} " if char in ",:" else char)
                if char in "{[":
                    brackets.append(char)
                elif char in "}]":
                    brackets.pop()
            if not brackets:
                break
            is_key = char in "{," and brackets[-1] == "{"
        yield from reader.until(close)
