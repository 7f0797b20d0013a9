"""Gives a conversation the shape in which transformers hands one to a template."""

import json
from typing import Any

from pagewarden_service.text.conversation import Message, Tool, ToolCall


def message_input(message: Message) -> dict[str, Any]:
    """A key is there only if it is set, since templates ask `'tool_calls' in message`."""
    optional = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "tool_calls": list(map(_call_input, message.tool_calls)),
        **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), message.reasoning),
    }
    present = {key: value for key, value in optional.items() if value}
    return {"role": message.role, "content": message.content, **present}


def tool_input(tool: Tool) -> dict[str, Any]:
    parameters = json.loads(tool.parameters)
    function = {"name": tool.name, "description": tool.description, "parameters": parameters}
    return {"type": "function", "function": function}


def _call_input(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.loads(call.arguments)}
    return ({"id": call.id} if call.id else {}) | {"type": "function", "function": function}
