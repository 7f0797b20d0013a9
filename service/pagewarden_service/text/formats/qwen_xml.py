"""The XML of Qwen3-Coder and Qwen3.5, where only the schema tells a string from a number.

<tool_call>
<function=weather>
<parameter=city>
Oslo
</parameter>
</function>
</tool_call>
"""

import json
import re
from collections.abc import Sequence

from pagewarden_service.text.formats.reader import Reader, Reading
from pagewarden_service.text.formats.tool_format import JsonStarts, ToolFormat, series

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PARAMETER, _END_OF_VALUE, _END_OF_FUNCTION = "<parameter=", "\n</parameter>\n", "</function>\n"
_JSON_WORDS = {"None": "null", "True": "true", "False": "false"}
_TELLING_LENGTH = 32 + len(_END_OF_VALUE)  # the most of a value that a json_start looks at


class QwenXml(ToolFormat):
    name = "qwen-xml"
    markers = (_OPEN, _CLOSE)
    notation = "bare"
    opener = _OPEN
    text_may_follow = True

    @staticmethod
    def is_in(template: str) -> bool:
        return all(tag in template for tag in (_OPEN, "<function=", _PARAMETER))

    def grammar(self, names: Sequence[str], most: int | None) -> list[str]:
        lark = self._tokens.lark
        body = self._any_call(names, "\n<function=NAME>\n")
        return [
            "calls: " + series(lark("\n", _OPEN), most),
            f"call: {body} {lark(_END_OF_FUNCTION, _CLOSE)}",
        ]

    def read_calls(self, reader: Reader, opening: str, json_starts: JsonStarts) -> Reading[None]:
        yield from reader.until("<function=")
        reader.begin_call(name := (yield from reader.word(">")))
        reader.add_arguments("{")
        starts, comma = json_starts[name], ""
        while (yield from reader.until(_PARAMETER, _END_OF_FUNCTION)) == _PARAMETER:
            key = yield from reader.word(">\n")
            reader.read(len(">\n"))
            reader.add_arguments(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            yield from _read_value(reader, starts.get(key, starts[None]))
            comma = ", "
        reader.add_arguments("}")
        yield from reader.until(self._tokens.read(_CLOSE))


def _read_value(reader: Reader, json_start: str) -> Reading[None]:
    while (
        json_start and len(reader.unread) < _TELLING_LENGTH and _END_OF_VALUE not in reader.unread
    ):
        yield
    if json_start and re.match(json_start, reader.unread):
        if word := (yield from reader.take(*_JSON_WORDS)):
            reader.add_arguments(_JSON_WORDS[word])
        yield from reader.until(_END_OF_VALUE, sink=reader.add_arguments)
    else:
        reader.add_arguments('"')
        yield from reader.until(_END_OF_VALUE, sink=reader.add_raw_string)
        reader.add_arguments('"')
