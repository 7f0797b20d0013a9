"""Checks a chat: its sizes and names at once, and its JSON where that cannot hold others up."""

import json
import math
import re
from collections.abc import Collection
from typing import Any

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_service import errors, limits
from pagewarden_service.errors import Violation
from pagewarden_service.intake.checks import Checks
from pagewarden_service.text.chat_template import ChatTemplate
from pagewarden_service.text.conversation import Conversation, Message, Tool, ToolCall

_ROLE = re.compile(rf"[A-Za-z0-9_-]{{1,{limits.MAX_ROLE_BYTES}}}")
# Every format writes these with no escape, and ends a name with some other character.
_TOOL_NAME = re.compile(rf"[A-Za-z0-9_.:/-]{{1,{limits.MAX_TOOL_NAME_BYTES}}}")
_NO_PARAMETERS = '{"type": "object", "properties": {}}'


def validate_chat(check: Checks, chat: pb.Chat, path: str) -> Conversation:
    messages = _messages(check, chat, f"{path}.messages")
    if chat.continue_last and messages:
        is_text = messages[-1].role == "assistant" and not messages[-1].tool_calls
        rule = "needs a last message that is the assistant's, with no tool_calls"
        check.that(is_text, f"{path}.continue_last", rule)
    tools = _tools(check, chat, f"{path}.tools")
    _check_choice(check, chat, [tool.name for tool in tools], path)
    thinking = chat.thinking if chat.HasField("thinking") else None
    return Conversation(messages, tools, thinking, chat.template_variables, chat.continue_last)


def check_for_template(conversation: Conversation, template: ChatTemplate, path: str) -> None:
    """Raises INVALID_REQUEST. It parses all the JSON, which may take a while."""
    for index, tool in enumerate(conversation.tools):
        _json_object(tool.parameters, f"{path}.tools[{index}].parameters")
    for index, message in enumerate(conversation.messages):
        for place, call in enumerate(message.tool_calls):
            _json_object(call.arguments, f"{path}.messages[{index}].tool_calls[{place}].arguments")

    check, reserved = Checks(), template.reserved_names
    if conversation.thinking is not None:
        rule = "cannot be set: this model's chat template has no such switch"
        check.that(template.thinking_switch, f"{path}.thinking", rule)
        reserved |= {template.thinking_switch} if template.thinking_switch else set()
    variables = _json_object(conversation.variables or "{}", f"{path}.template_variables")
    for name in sorted(reserved.intersection(variables)):
        check.that(False, f"{path}.template_variables", f"cannot replace {name}")
    check.raise_found()


def _messages(check: Checks, chat: pb.Chat, path: str) -> tuple[Message, ...]:
    check.that(chat.messages, path, "must have at least one message")
    if not check.at_most(chat.messages, limits.MAX_CHAT_MESSAGES, path, "messages"):
        return ()
    calls = sum(len(message.tool_calls) for message in chat.messages)
    if not check.at_most(range(calls), limits.MAX_TOOL_CALLS, path, "tool_calls"):
        return ()
    messages = tuple(map(_message, chat.messages))
    rule = f'must be 1 to {limits.MAX_ROLE_BYTES} letters, digits, "_" or "-", such as "user"'
    for index, message in enumerate(messages):
        is_named = all(call.name for call in message.tool_calls)
        if not (
            check.that(_ROLE.fullmatch(message.role), f"{path}[{index}].role", rule)
            and check.that(is_named, f"{path}[{index}].tool_calls", "must each have a name")
        ):
            break
    return messages


def _message(sent: pb.ChatMessage) -> Message:
    calls = tuple(ToolCall(each.id, each.name, each.arguments or "{}") for each in sent.tool_calls)
    return Message(sent.role, sent.content, sent.reasoning, sent.name, sent.tool_call_id, calls)


def _tools(check: Checks, chat: pb.Chat, path: str) -> tuple[Tool, ...]:
    if not check.at_most(chat.tools, limits.MAX_TOOLS, path, "tools"):
        return ()
    size = sum(len((t.name + t.description + t.parameters).encode()) for t in chat.tools)
    check.at_most(range(size), limits.MAX_TOOLS_BYTES, path, "bytes")
    rule = f'must be 1 to {limits.MAX_TOOL_NAME_BYTES} letters, digits or any of "_-.:/"'
    tools: dict[str, Tool] = {}
    for index, tool in enumerate(chat.tools):
        check.that(_TOOL_NAME.fullmatch(tool.name), f"{path}[{index}].name", rule)
        check.that(tool.name not in tools, f"{path}[{index}].name", "is that of an earlier tool")
        parameters = tool.parameters or _NO_PARAMETERS
        tools[tool.name] = Tool(tool.name, tool.description, parameters, tool.strict)
    return tuple(tools.values())


def _check_choice(check: Checks, chat: pb.Chat, names: Collection[str], path: str) -> None:
    check.that(chat.tool_choice in pb.ToolChoice.values(), f"{path}.tool_choice", "is not known")
    is_required = chat.tool_choice == pb.TOOL_CHOICE_REQUIRED
    check.that(chat.tools or not is_required, f"{path}.tool_choice", "needs tools")
    if chat.tool_name:
        check.that(chat.tool_name in names, f"{path}.tool_name", "is not among the tools")
        may_call = chat.tool_choice != pb.TOOL_CHOICE_NONE
        check.that(may_call, f"{path}.tool_name", "cannot be used with TOOL_CHOICE_NONE")
    if chat.HasField("max_tool_calls"):
        check.within(chat.max_tool_calls, 1, limits.MAX_TOOL_CALLS, f"{path}.max_tool_calls")


def _json_object(text: str, path: str) -> dict[str, Any]:
    too_deep = f"is nested more than {limits.MAX_SCHEMA_DEPTH} deep"
    try:
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
        json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        rule = f"is not JSON at line {error.lineno}, column {error.colno}"
    except UnicodeError:
        rule = "has half of a surrogate pair, which is no character"
    except ValueError:
        rule = "is not strict JSON: a number is NaN, infinite or too long"
    except RecursionError:
        rule = too_deep
    else:
        if isinstance(value, dict) and not _is_too_deep(value):
            return value
        rule = too_deep if isinstance(value, dict) else "must be a JSON object"
    raise errors.invalid_request(Violation(path, rule))


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError
    return number


def _is_too_deep(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(limits.MAX_SCHEMA_DEPTH):
        members = (m for each in level for m in (each.values() if type(each) is dict else each))
        if not (level := [member for member in members if isinstance(member, dict | list)]):
            return False
    return True
