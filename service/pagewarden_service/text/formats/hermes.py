"""Hermes JSON, of Qwen 2.5 and 3, Granite 4 and SmolLM3.

<tool_call>
{"name": "weather", "arguments": {"city": "Oslo"}}
</tool_call>
"""

from collections.abc import Sequence

from pagewarden_service.text.formats.reader import Reader, Reading
from pagewarden_service.text.formats.tool_format import JsonStarts, ToolFormat, series

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(ToolFormat):
    name = "hermes"
    markers = (_OPEN, _CLOSE)
    opener = _OPEN
    text_may_follow = True

    @staticmethod
    def is_in(template: str) -> bool:
        # Other families put other things between the same tags.
        return _OPEN in template and '{"name": ' in template.replace('\\"', '"')

    def grammar(self, names: Sequence[str], most: int | None) -> list[str]:
        lark = self._tokens.lark
        body = self._any_call(names, '{"name": "NAME", "arguments": ')
        return [
            "calls: " + series(lark("\n", _OPEN), most),
            rf'call: "\n"? {body} "}}" "\n"? {lark(_CLOSE)}',
        ]

    def read_calls(self, reader: Reader, opening: str, json_starts: JsonStarts) -> Reading[None]:
        yield from reader.named_json()
        yield from reader.until(self._tokens.read(_CLOSE))
