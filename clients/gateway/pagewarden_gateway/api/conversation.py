"""What chat completions and responses share: tools, reasoning and the template's options."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from pydantic import Field

from pagewarden.v1.inference_pb2 import ModelInfoResponse
from pagewarden_gateway import errors
from pagewarden_gateway.api.fields import Fields, JsonObject, fault
from pagewarden_gateway.api.options import Keywords, Options
from pagewarden_gateway.field_names import FieldNames

Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Most templates know only on and off, so a lower effort is also a bound on the reasoning.
_REASONING_TOKENS = {"none": 0, "minimal": 256, "low": 1024, "medium": 4096}
_TEMPLATE_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class Function(Fields):
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class SchemaFormat(Fields):
    type: Literal["json_schema"] = "json_schema"
    name: str = ""
    description: str | None = None
    strict: bool | None = None  # it is enforced either way
    document: JsonObject = Field(alias="schema")


class PlainFormat(Fields):
    type: Literal["text", "json_object"]

    @property
    def document(self) -> JsonObject | None:
        return {"type": "object"} if self.type == "json_object" else None


@dataclass(frozen=True, slots=True)
class ToolChoice:
    mode: str = "auto"
    name: str | None = None  # it must call this one
    allowed: Sequence[str] | None = None

    @classmethod
    def of_word(cls, word: Any) -> "ToolChoice":
        if word not in ("auto", "none", "required"):
            raise fault("must be auto, none, required or an object")
        return cls(word)


class ConversationOptions(Options):
    parallel_tool_calls: bool = True
    max_tool_calls: int | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: JsonObject = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    max_reasoning_tokens: int | None = None
    split_reasoning: bool = True

    def template_keywords(
        self, effort: Effort | None, model: ModelInfoResponse, names: FieldNames
    ) -> Keywords:
        """`names` has the effort's field as "chat.thinking"."""
        if self.add_generation_prompt == self.continue_final_message:
            rule = "must be the opposite of continue_final_message"
            raise errors.invalid("add_generation_prompt", rule)
        variables, budget = self.chat_template_kwargs, self.max_reasoning_tokens
        thinking = None
        if effort and model.reasoning_format:
            variables = {"reasoning_effort": _TEMPLATE_EFFORTS.get(effort, effort)} | variables
            if budget is None:
                budget = _REASONING_TOKENS.get(effort)
                names["max_reasoning_tokens"] = names["chat.thinking"]
        if effort and model.has_thinking_switch:
            thinking = effort != "none"
        elif effort not in (None, "none") and not model.reasoning_format:
            raise errors.invalid(names["chat.thinking"], "must be none: this model does not reason")
        return {
            "thinking": thinking,
            "template_variables": variables or None,
            "continue_last": self.continue_final_message,
            "max_reasoning_tokens": budget,
            "split_reasoning": self.split_reasoning and bool(model.reasoning_format),
        }

    def tool_keywords(
        self, tools: Sequence[Function], choice: ToolChoice, names: FieldNames, wrapper: str = ""
    ) -> Keywords:
        """`wrapper` is the path from an item of `tools` to its function."""
        if choice.allowed is not None and not {tool.name for tool in tools} >= {*choice.allowed}:
            raise errors.invalid("tool_choice", "allows a function that is not among the tools")
        offered: list[dict[str, Any]] = []
        for index, tool in enumerate(tools):
            if choice.allowed is None or tool.name in choice.allowed:
                for field in ("name", "parameters"):
                    names[f"chat.tools[{len(offered)}].{field}"] = (
                        f"tools[{index}]{wrapper}.{field}"
                    )
                offered.append({name: getattr(tool, name) for name in Function.model_fields})
        most = self.max_tool_calls
        if offered and (choice.name is not None or not self.parallel_tool_calls):
            most = 1 if most is None else min(most, 1)
        return {
            "tools": offered or None,
            "tool_choice": choice.mode,
            "tool_name": choice.name,
            "max_tool_calls": most,
        }
