"""Tools, and the messages of a chat that uses them, as the wire carries them."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

ChatMessage: TypeAlias = Mapping[str, Any]
# A typed function, a Pydantic model, or {"name", "description", "parameters", "strict"}.
Tool: TypeAlias = Callable[..., Any] | Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call. Its arguments are plain JSON values, which Pydantic can make into objects."""

    id: str
    name: str
    arguments: dict[str, Any]

    def result(self, content: object) -> dict[str, Any]:
        """The message that answers it. Anything but a string is sent as JSON."""
        text = json_text(content)
        return {"role": "tool", "tool_call_id": self.id, "name": self.name, "content": text}


def json_text(value: Any) -> str:
    """A string is taken to be that text already."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=_as_plain)


def _as_plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


def message_fields(message: ChatMessage) -> dict[str, Any]:
    fields = dict(message)
    if calls := fields.get("tool_calls"):
        fields["tool_calls"] = [_with_json_text(_unwrapped(call), "arguments") for call in calls]
    return fields


def tool_fields(tool: Tool) -> dict[str, Any]:
    if isinstance(tool, Mapping):
        return _with_json_text(_unwrapped(tool), "parameters")
    if not (inspect.isroutine(tool) or hasattr(tool, "model_json_schema")):
        raise TypeError("expected typed functions, Pydantic models or mappings")
    try:
        from pagewarden._pydantic import parameters_of
    except ModuleNotFoundError:
        raise TypeError("a function's schema needs Pydantic: pip install pydantic") from None
    return {
        "name": tool.__name__,
        "description": inspect.cleandoc(tool.__doc__ or ""),
        "parameters": json_text(parameters_of(tool)),
        "strict": True,
    }


def _unwrapped(entry: Mapping[str, Any]) -> dict[str, Any]:
    """transformers and OpenAI put a tool's or a call's fields under "function"."""
    outer = {key: value for key, value in dict(entry).items() if key not in ("type", "function")}
    return outer | dict(entry.get("function", ()))


def _with_json_text(fields: dict[str, Any], key: str) -> dict[str, Any]:
    return fields if fields.get(key) is None else fields | {key: json_text(fields[key])}
