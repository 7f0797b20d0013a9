"""Lays out a conversation with the checkpoint's chat template."""

import json
import secrets
from collections.abc import Collection, Mapping

from jinja2 import TemplateSyntaxError, nodes

from pagewarden_engine.api import TemplateSource
from pagewarden_engine.errors import StartupError
from pagewarden_service.text.conversation import Conversation
from pagewarden_service.text.markers import Markers
from pagewarden_service.text.sandbox import render_bounded
from pagewarden_service.text.template_input import message_input, tool_input
from pagewarden_service.text.template_language import ChatEnvironment, RaisedByTemplateError

_MAX_REASON_CHARS = 200
_GENERIC_REASON = "The model's chat template could not lay out these messages."
_NOT_CONTINUED = "It leaves out the last message's content, so that cannot be continued."

# The output's limit, in characters. JSON can write one character of a message as six.
_BASE_OUTPUT = 1 << 20
_OUTPUT_PER_MESSAGE = 1024
_OUTPUT_PER_CHAR = 8


class NoChatTemplateError(Exception):
    """The checkpoint has no chat template."""


class ChatRejectedError(Exception):
    """The template refused the messages, or failed on them. `reason` is safe to show a caller."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class ChatTemplate:
    """A compiled template, which several threads may render at once."""

    def __init__(
        self, source: TemplateSource, named_tokens: Mapping[str, str], tokens: Collection[str]
    ) -> None:
        """Those of the `tokens` that the template writes become its markers."""
        self.text = _as_one_template(source)
        environment = ChatEnvironment()
        problem = f"{source.origin}: the chat template does not compile"
        try:
            tree = environment.parse(self.text)
            self.thinking_switch = _thinking_switch(tree)
            self.markers = Markers(tree, named_tokens.values(), tokens)
            self._template = environment.compile_with(tree, self.markers)
        except TemplateSyntaxError as error:
            detail = _one_line(error.message or "")
            raise StartupError(f"{problem}: line {error.lineno}: {detail}") from error
        except (RecursionError, SyntaxError, ValueError) as error:
            # Jinja leaves some checks to Python: deep nesting, a {% break %} outside a loop.
            raise StartupError(problem) from error
        self._variables = {
            **{name: self.markers.disguise(token) for name, token in named_tokens.items()},
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        own = {"messages", "tools", "add_generation_prompt"}
        self.reserved_names = frozenset({*own, *named_tokens, *environment.globals})

    def render(self, conversation: Conversation) -> str:
        """The conversation and the opening of the answer, with markers as their aliases."""
        turns = list(map(message_input, conversation.messages))
        variables = self._variables | json.loads(conversation.variables or "{}")
        variables |= {"messages": turns, "tools": list(map(tool_input, conversation.tools)) or None}
        if conversation.thinking is not None and self.thinking_switch:
            variables[self.thinking_switch] = conversation.thinking
        parts = len(conversation.tools) + sum(1 + len(m.tool_calls) for m in conversation.messages)
        characters = sum(map(len, conversation.texts()))
        max_size = _BASE_OUTPUT + _OUTPUT_PER_MESSAGE * parts + _OUTPUT_PER_CHAR * characters
        if not conversation.continue_last:
            return self._render(variables, max_size)

        # The space shows whether the template trims, as it would have trimmed the content.
        end = f"({secrets.randbits(128)})"
        turns[-1]["content"] += f"{end} "
        rendered = self._render(variables | {"add_generation_prompt": False}, max_size)
        before, found, after = rendered.rpartition(end)
        if not found or end in before:
            raise ChatRejectedError(_NOT_CONTINUED)
        return before if after.startswith(" ") else before.rstrip()

    def _render(self, variables: Mapping[str, object], max_size: int) -> str:
        try:
            rendered = render_bounded(self._template, variables, max_size)
            rendered.encode()  # A template can write half a surrogate pair, which is not text.
        except RaisedByTemplateError as error:
            reason = _one_line(self.markers.reveal(str(error)))
            raise ChatRejectedError(reason or _GENERIC_REASON) from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise ChatRejectedError(_GENERIC_REASON) from error
        return self.markers.close_seams(rendered)


def _as_one_template(source: TemplateSource) -> str:
    """Jinja drops a template's last line break and the one after a tag, and `+` keeps spaces."""
    if not source.for_tools:
        return source.text
    plain, for_tools = (text.removesuffix("\n") for text in (source.text, source.for_tools))
    return f"{{% if not tools %}}\n{plain}{{%+ else %}}\n{for_tools}{{%+ endif %}}"


def _thinking_switch(template: nodes.Template) -> str | None:
    """A template that assigns to `thinking` may only keep a message's reasoning in it."""
    names = {(name.name, name.ctx) for name in template.find_all(nodes.Name)}
    if ("enable_thinking", "load") in names:
        return "enable_thinking"
    is_switch = {use for name, use in names if name == "thinking"} == {"load"}
    return "thinking" if is_switch else None


def _one_line(message: str) -> str:
    start = message.lstrip()[:_MAX_REASON_CHARS]
    return "".join(char if char.isprintable() else " " for char in start).strip()
