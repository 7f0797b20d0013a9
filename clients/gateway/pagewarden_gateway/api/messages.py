"""A chat's messages, and the parts that their text may come in."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import PlainValidator, TypeAdapter

from pagewarden_gateway.api.fields import Fields, Items, by_type, fault


class _Part(Fields):
    harmless = frozenset(
        {"type", "annotations", "logprobs", "parsed", "prompt_cache_breakpoint", "cache_control"}
    )
    text: str


class _Refusal(Fields):
    harmless = frozenset({"type"})
    refusal: str


_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
_PART_KINDS: dict[str, type[Fields]] = {**dict.fromkeys(_TEXT_PARTS, _Part), "refusal": _Refusal}
_PARTS: TypeAdapter[list[Any]] = TypeAdapter(
    Items[Annotated[Any, PlainValidator(by_type(_PART_KINDS))]]
)


def _joined(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise fault("must be a string or an array of text parts")
    parts = _PARTS.validate_python(content)
    return "\n".join(part.text if isinstance(part, _Part) else part.refusal for part in parts)


Text: TypeAlias = Annotated[str, PlainValidator(_joined)]


def template_role(role: str) -> str:
    """No chat template but gpt-oss's knows "developer", and that one reads "system" as it."""
    return "system" if role == "developer" else role


class _Function(Fields):
    harmless = frozenset({"parsed_arguments"})  # the SDK's parse() adds it
    name: str
    arguments: str = ""


class _ToolCall(Fields):
    harmless = frozenset({"index"})
    type: Literal["function"] = "function"
    id: str = ""
    function: _Function


class Message(Fields):
    # Clients send back whole what they got, with what their library added.
    harmless = frozenset({"annotations", "parsed", "provider_specific_fields", "cache_control"})
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    refusal: str = ""
    name: str = ""
    tool_calls: Items[_ToolCall] = []
    tool_call_id: str = ""
    reasoning_content: str = ""
    reasoning: str = ""

    def for_server(self) -> dict[str, Any]:
        return {
            "role": template_role(self.role),
            "content": self.content or self.refusal,
            "name": self.name,
            "tool_call_id": self.tool_call_id,
            "reasoning": self.reasoning_content or self.reasoning,
            "tool_calls": [
                {"id": call.id, "name": call.function.name, "arguments": call.function.arguments}
                for call in self.tool_calls
            ],
        }
