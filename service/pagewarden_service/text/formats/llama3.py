"""The JSON of Llama 3.1 to 3.3: one call, which is the whole answer and needs no marker.

{"name": "weather", "parameters": {"city": "Oslo"}}
"""

from collections.abc import Sequence

from pagewarden_service.text.formats.marker_tokens import Phrase
from pagewarden_service.text.formats.reader import Reader, Reading
from pagewarden_service.text.formats.tool_format import JsonStarts, ToolFormat

_TAG = "<|python_tag|>"
# The models often copy the second form from the tools' own descriptions.
_HEADS = ('{"name": "NAME", "parameters": ', '{"type": "function", "name": "NAME", "parameters": ')


class Llama3(ToolFormat):
    name = "llama3"
    markers = (_TAG,)

    @staticmethod
    def is_in(template: str) -> bool:
        return "<|start_header_id|>" in template and '"parameters": ' in template

    def openings(self, names: Sequence[str]) -> list[Phrase]:
        """Each runs up to the arguments, so that other JSON with a name in it stays text."""
        heads = [head.replace("NAME", name) for head in _HEADS for name in names]
        return [phrase for head in heads for phrase in ((head,), (_TAG, head))]

    def grammar(self, names: Sequence[str], most: int | None) -> list[str]:
        bodies = " | ".join(self._any_call(names, head) for head in _HEADS)
        return [f'calls: {self._tokens.lark(_TAG)}? ({bodies}) "}}"']

    def read_calls(self, reader: Reader, opening: str, json_starts: JsonStarts) -> Reading[None]:
        reader.begin_call(opening.split('"')[-4])
        yield from reader.json_arguments()
        yield from reader.until("}")
