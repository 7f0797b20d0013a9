"""Says what the server said about gRPC's fields in the names that the caller used."""

import re

_COMMON = {
    "request_id": "X-Request-Id",
    "prompt_ids": "prompt",
    "guidance": "cfg_scale",
    "guidance.negative_prompt": "negative_prompt",
    "guidance.negative_chat": "negative_prompt",
    "guidance.negative_ids": "negative_prompt",
    "chat.tools": "tools",
    "chat.tool_choice": "tool_choice",
    "chat.tool_name": "tool_choice",
    "chat.max_tool_calls": "max_tool_calls",
    "chat.template_variables": "chat_template_kwargs",
    "chat.continue_last": "continue_final_message",
    "constraint.json_schema": "json_schema",
    "constraint.regex": "regex",
    "constraint.grammar": "grammar",
    "constraint.choice": "choice",
}
_ENUM_VALUE = re.compile(r"\b(?:TRUNCATION|TOOL_CHOICE)_([A-Z_]+)")
_NO_CHATS = "Send prompt or prompt_ids instead of chat"


class FieldNames(dict[str, str]):
    """From a path in GenerateRequest to HTTP's name. A route adds those that depend on its body."""

    def __init__(self) -> None:
        super().__init__(_COMMON)

    def of(self, path: str) -> str:
        """The name of the nearest field that holds it."""
        holder = path
        while holder and holder not in self:
            holder = holder[: max(holder.rfind("."), holder.rfind("["), 0)]
        return self[holder] if holder else path.removeprefix("sampling.")

    def in_rule(self, rule: str) -> str:
        """A rule may quote the caller's schema, so no ordinary word is touched."""
        rule = rule.replace("with max_reasoning_tokens", f"with {self.of('max_reasoning_tokens')}")
        return _ENUM_VALUE.sub(lambda value: f'"{value[1].lower()}"', rule)

    def in_advice(self, message: str) -> str:
        message = self.in_rule(message).replace(_NO_CHATS, "Use /v1/completions")
        return re.sub(r"\b(max_tokens|guidance|request_id)\b", lambda w: self.of(w[0]), message)

    def blamed_for(self, reason: str, message: str) -> str | None:
        if reason == "PROMPT_TOO_LONG":
            is_negative = message.startswith("The negative")
            return "negative_prompt" if is_negative else self.get("chat", "prompt")
        return "tools" if reason == "TOOLS_NOT_SUPPORTED" else None
