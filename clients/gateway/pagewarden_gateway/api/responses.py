"""The body of /v1/responses. Nothing is stored, so its input is the whole conversation."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainValidator

from pagewarden.v1.inference_pb2 import ModelInfoResponse
from pagewarden_gateway.api.conversation import (
    ConversationOptions,
    Effort,
    Function,
    PlainFormat,
    SchemaFormat,
    ToolChoice,
)
from pagewarden_gateway.api.fields import Fields, Items, by_type, few_entries
from pagewarden_gateway.api.messages import Text, template_role
from pagewarden_gateway.api.options import Keywords
from pagewarden_gateway.field_names import FieldNames


class _Item(Fields):
    harmless = frozenset({"type", "id", "status"})


class _Message(_Item):
    harmless = _Item.harmless | {"phase"}
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class _Reasoning(_Item):
    harmless = _Item.harmless | {"summary"}
    content: Text = ""


class _Call(_Item):
    harmless = _Item.harmless | {"parsed_arguments"}
    call_id: str
    name: str
    arguments: str


class _CallOutput(_Item):
    call_id: str
    output: Text
    name: str = ""


class _Tool(Function):
    type: Literal["function"]
    defer_loading: Literal[False] | None = None


class _AllowedTools(Fields):
    type: str
    mode: Literal["auto", "required"]
    tools: Items[_Tool]


_item = by_type(
    {
        "message": _Message,
        "reasoning": _Reasoning,
        "function_call": _Call,
        "function_call_output": _CallOutput,
    },
    default="message",
)
_choice_object = by_type({"function": _Tool, "allowed_tools": _AllowedTools})
_format = by_type({"text": PlainFormat, "json_object": PlainFormat, "json_schema": SchemaFormat})


def _tool_choice(value: Any) -> ToolChoice:
    match _choice_object(value) if isinstance(value, dict) else value:
        case _Tool(name=name):
            return ToolChoice("required", name)
        case _AllowedTools(mode=mode, tools=tools):
            return ToolChoice(mode, allowed=[tool.name for tool in tools])
    return ToolChoice.of_word(value)


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class _TextOptions(Fields):
    harmless = frozenset({"verbosity"})  # only a hint, and the Agents SDK sends one by default
    format: Annotated[PlainFormat | SchemaFormat, PlainValidator(_format)] = PlainFormat(
        type="text"
    )


class _ReasoningOptions(Fields):
    harmless = frozenset({"summary", "generate_summary"})  # the reasoning itself is sent
    effort: Effort | None = None


class ResponseBody(ConversationOptions):
    input: Annotated[Items[Annotated[_Item, PlainValidator(_item)]], BeforeValidator(_as_items)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[Annotated[_Tool, PlainValidator(by_type({"function": _Tool}))]] = []
    tool_choice: Annotated[ToolChoice, PlainValidator(_tool_choice)] = ToolChoice()
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Items[str] = []  # all but the logprobs are about items that we never write
    background: Literal[False] = False
    metadata: Annotated[dict[str, str], BeforeValidator(few_entries)] = {}

    @property
    def has_logprobs(self) -> bool:
        return bool(self.top_logprobs) or "message.output_text.logprobs" in self.include

    def request(self, model: ModelInfoResponse, names: FieldNames) -> Keywords:
        names["chat"] = "input"
        names["chat.thinking"] = "reasoning.effort"
        names["constraint"] = "text.format"
        names["logprobs"] = "top_logprobs"
        names["max_tokens"] = "max_output_tokens"
        return {
            **self.keywords(names, self.text.format.document),
            **self.template_keywords(self.reasoning.effort, model, names),
            **self.tool_keywords(self.tools, self.tool_choice, names),
            "chat": _chat(self.instructions, self.input, names),
            "max_tokens": self.max_output_tokens,
            "logprobs": (self.top_logprobs or 0) if self.has_logprobs else None,
        }

    def settings(self) -> dict[str, Any]:
        """What a response repeats of its request."""
        choice: Any = self.tool_choice.mode
        if self.tool_choice.name is not None:
            choice = {"type": "function", "name": self.tool_choice.name}
        elif self.tool_choice.allowed is not None:
            tools = [{"type": "function", "name": name} for name in self.tool_choice.allowed]
            choice = {"type": "allowed_tools", "mode": choice, "tools": tools}
        same = ("instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "top_p")
        return {name: getattr(self, name) for name in same} | {
            "tool_choice": choice,
            "tools": [
                {name: getattr(tool, name) for name in ("type", *Function.model_fields)}
                for tool in self.tools
            ],
            "text": {"format": self.text.format.model_dump(by_alias=True)},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "truncation": "disabled" if self.truncation == "disabled" else "auto",
            "metadata": self.metadata,
            "previous_response_id": None,
            "store": False,
        }


def _chat(
    instructions: str | None, items: Sequence[_Item], names: FieldNames
) -> list[dict[str, Any]]:
    """An assistant's reasoning, text and calls are separate items, and make one message."""
    chat: list[dict[str, Any]] = []
    if instructions:
        chat.append({"role": "system", "content": instructions})

    def turn(*, is_new: bool = False) -> dict[str, Any]:
        if is_new or not chat or chat[-1]["role"] != "assistant":
            chat.append({"role": "assistant", "content": "", "tool_calls": []})
        return chat[-1]

    for index, item in enumerate(items):
        match item:
            case _Reasoning():
                turn(is_new=True)["reasoning"] = item.content
            case _Message(role="assistant"):
                follows_text = index > 0 and isinstance(items[index - 1], _Message)
                turn(is_new=follows_text)["content"] += item.content
            case _Message():
                chat.append({"role": template_role(item.role), "content": item.content})
            case _Call():
                calls = turn()["tool_calls"]
                path = f"chat.messages[{len(chat) - 1}].tool_calls[{len(calls)}].arguments"
                names[path] = f"input[{index}].arguments"
                calls.append({"id": item.call_id, "name": item.name, "arguments": item.arguments})
            case _CallOutput():
                result = {"tool_call_id": item.call_id, "name": item.name, "content": item.output}
                chat.append({"role": "tool"} | result)
    return chat
