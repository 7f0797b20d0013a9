"""The calls of Mistral: a JSON list, or where the tokenizer has [ARGS], each by itself.

[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}]
[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}
"""

from collections.abc import Sequence

from pagewarden_service.text.formats.reader import Reader, Reading
from pagewarden_service.text.formats.tool_format import JsonStarts, ToolFormat, series

_OPEN, _ID, _ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_ANY_ID = "/[A-Za-z0-9]{9}/"  # some models make one up. It is not used, since they repeat them.


class Mistral(ToolFormat):
    name = "mistral"
    markers = (_OPEN, _ID, _ARGUMENTS)
    opener = _OPEN

    @staticmethod
    def is_in(template: str) -> bool:
        return _OPEN in template

    def grammar(self, names: Sequence[str], most: int | None) -> list[str]:
        lark = self._tokens.lark
        if _ARGUMENTS in self._tokens.ids:
            body = self._any_call(names, "NAME", f"({lark(_ID)} {_ANY_ID})?", lark(_ARGUMENTS))
            return ["calls: " + series(lark(_OPEN), most), f"call: {body}"]
        body = self._any_call(names, '{"name": "NAME", "arguments": ')
        return [
            f'calls: " "? "[" {series(lark(", "), most)} "]"',
            rf'call: {body} (", \"id\": \"" {_ANY_ID} "\"")? "}}"',
        ]

    def read_calls(self, reader: Reader, opening: str, json_starts: JsonStarts) -> Reading[None]:
        read = self._tokens.read
        if _ARGUMENTS in self._tokens.ids:
            reader.begin_call((yield from reader.word(read(_ID), read(_ARGUMENTS))))
            yield from reader.until(read(_ARGUMENTS))
            yield from reader.json_arguments()
            return
        yield from reader.named_json()
        while (yield from reader.until("}]", "}, ")) != "}]":
            yield from reader.named_json()
