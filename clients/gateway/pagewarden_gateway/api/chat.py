"""/v1/chat/completions."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field, PlainValidator

from pagewarden import GenerateResponse
from pagewarden.v1.inference_pb2 import ModelInfoResponse, ToolCall
from pagewarden_gateway import errors
from pagewarden_gateway.api.conversation import (
    ConversationOptions,
    Effort,
    Function,
    PlainFormat,
    SchemaFormat,
    ToolChoice,
)
from pagewarden_gateway.api.fields import Fields, Items, by_type
from pagewarden_gateway.api.messages import Message
from pagewarden_gateway.api.options import Keywords
from pagewarden_gateway.api.reply import FINISH_REASONS, ChoicesReply
from pagewarden_gateway.field_names import FieldNames


class _Tool(Fields):
    harmless = frozenset({"cache_control"})
    type: Literal["function"]
    function: Function


class _Allowed(Fields):
    mode: Literal["auto", "required"]
    tools: Items[_Tool]


class _AllowedTools(Fields):
    type: str
    allowed_tools: _Allowed


class _WrappedSchema(Fields):
    type: str
    json_schema: SchemaFormat


_choice_object = by_type({"function": _Tool, "allowed_tools": _AllowedTools})
_format_object = by_type(
    {"text": PlainFormat, "json_object": PlainFormat, "json_schema": _WrappedSchema}
)


def _tool_choice(value: Any) -> ToolChoice:
    match _choice_object(value) if isinstance(value, dict) else value:
        case _Tool(function=function):
            return ToolChoice("required", function.name)
        case _AllowedTools(allowed_tools=allowed):
            return ToolChoice(allowed.mode, allowed=[tool.function.name for tool in allowed.tools])
    return ToolChoice.of_word(value)


def _format(value: Any) -> Fields:
    found = _format_object(value)
    return found.json_schema if isinstance(found, _WrappedSchema) else found


ResponseFormat: TypeAlias = Annotated[PlainFormat | SchemaFormat, PlainValidator(_format)]


class ChatBody(ConversationOptions):
    harmless = ConversationOptions.harmless | {"prediction", "verbosity"}
    messages: Items[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    n: int | None = None
    logprobs: bool = False
    tools: Items[_Tool] = []
    tool_choice: Annotated[ToolChoice, PlainValidator(_tool_choice)] = ToolChoice()
    response_format: ResponseFormat = PlainFormat(type="text")
    reasoning_effort: Effort | None = None
    modalities: Annotated[list[Literal["text"]], Field(max_length=1)] = []
    return_token_ids: bool = False

    def request(self, model: ModelInfoResponse, names: FieldNames) -> Keywords:
        self._name_fields(names)
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise errors.invalid("max_tokens", "differs from max_completion_tokens. Send one")
        if self.top_logprobs and not self.logprobs:
            raise errors.invalid("top_logprobs", "needs logprobs to be true")
        functions = [tool.function for tool in self.tools]
        return {
            **self.keywords(names, self.response_format.document),
            **self.template_keywords(self.reasoning_effort, model, names),
            **self.tool_keywords(functions, self.tool_choice, names, ".function"),
            "chat": [message.for_server() for message in self.messages],
            "max_tokens": next(iter(limits), None),
            "n": self.n,
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
        }

    def _name_fields(self, names: FieldNames) -> None:
        names["chat"] = "messages"
        names["chat.thinking"] = "reasoning_effort"
        names["constraint"] = "response_format"
        names["logprobs"] = "top_logprobs"
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        for index, message in enumerate(self.messages):
            calls = f"messages[{index}].tool_calls"
            if message.tool_calls:
                names[f"chat.{calls}"] = calls
            for place in range(len(message.tool_calls)):
                names[f"chat.{calls}[{place}].arguments"] = f"{calls}[{place}].function.arguments"


class ChatReply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, model: ModelInfoResponse, names: FieldNames) -> None:
        super().__init__(body, model, names)
        self.requests = [body.request(model, names)]
        self._has_logprobs = body.logprobs
        self._has_ids = body.return_token_ids

    def opening(self) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return b"".join(
            self.chunk({"index": index, "delta": delta, "logprobs": None, "finish_reason": None})
            for index in range(self.choices)
        )

    def events(self, message: GenerateResponse) -> bytes:
        delta: dict[str, Any] = {}
        if message.reasoning:
            delta["reasoning_content"] = message.reasoning
        if message.text:
            delta["content"] = message.text
        if message.tool_calls:
            delta["tool_calls"] = [{"index": c.index} | _call(c) for c in message.tool_calls]
        choice = self._choice(message) | {"delta": delta, "finish_reason": None}
        events = self.chunk(choice) if delta or message.logprobs or self._has_ids else b""
        if message.finish_reason:  # alone, as OpenAI's is: some clients read nothing beside it
            ending = {"logprobs": None, "finish_reason": FINISH_REASONS[message.finish_reason]}
            events += self.chunk({"index": message.index, "delta": {}} | ending)
        return events

    def whole_choice(self, message: GenerateResponse) -> dict[str, Any]:
        said: dict[str, Any] = {"role": "assistant", "content": message.text, "refusal": None}
        if message.reasoning:
            said["reasoning_content"] = message.reasoning
        if message.tool_calls:
            said["content"] = message.text or None
            said["tool_calls"] = [_call(call) for call in message.tool_calls]
        reason = FINISH_REASONS[message.finish_reason]
        return self._choice(message) | {"message": said, "finish_reason": reason}

    def _choice(self, message: GenerateResponse) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": message.index, "logprobs": None}
        if self._has_logprobs:
            entries = self.spellings.as_objects(message.logprobs)
            choice["logprobs"] = {"content": entries, "refusal": None}
        if self._has_ids:
            choice["token_ids"] = list(message.token_ids)
        return choice


def _call(call: ToolCall) -> dict[str, Any]:
    if not call.name:
        return {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}
