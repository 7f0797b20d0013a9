"""A chat, as the caller sent it. Every string in it is plain text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object


class Tool(NamedTuple):
    name: str
    description: str
    parameters: str  # a JSON Schema
    strict: bool = False


class Message(NamedTuple):
    role: str
    content: str
    reasoning: str = ""
    name: str = ""
    tool_call_id: str = ""
    tool_calls: tuple[ToolCall, ...] = ()


@dataclass(frozen=True, slots=True)
class Conversation:
    """Its JSON stays text until it is rendered, since parsed it can take many times the memory."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    thinking: bool | None = None
    variables: str = ""  # a JSON object
    continue_last: bool = False

    def texts(self) -> Iterator[str]:
        """All but the roles."""
        yield self.variables
        for tool in self.tools:
            yield from (tool.name, tool.description, tool.parameters)
        for message in self.messages:
            yield from (message.content, message.reasoning, message.name, message.tool_call_id)
            for call in message.tool_calls:
                yield from call
