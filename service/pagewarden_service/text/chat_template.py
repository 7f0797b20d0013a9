"""Lays out a conversation with the checkpoint's chat template."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

from jinja2 import TemplateSyntaxError

from pagewarden_engine.api import TemplateSource
from pagewarden_engine.errors import StartupError
from pagewarden_service.text.control_tokens import ControlAliases
from pagewarden_service.text.sandbox import BoundedSandbox, render_bounded

_MAX_REASON_CHARS = 200
_GENERIC_REASON = "The model's chat template could not lay out these messages."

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


class _RaisedByTemplateError(Exception):
    """Carries the message that a template gave to raise_exception."""


def _raise_exception(message: object) -> NoReturn:
    # Any other value would print as Python's view of it, class names included.
    raise _RaisedByTemplateError(message if isinstance(message, str) else "")


class ChatTemplate:
    """A compiled template, which several threads may render at once."""

    def __init__(
        self, source: TemplateSource, named_tokens: Mapping[str, str], aliases: ControlAliases
    ) -> None:
        self._aliases = aliases
        self._variables = {
            **{name: aliases.disguise(token) for name, token in named_tokens.items()},
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            "raise_exception": _raise_exception,
        }
        sandbox = BoundedSandbox()
        problem = f"{source.origin}: the chat template does not compile"
        try:
            tree = sandbox.parse(source.text)
            aliases.disguise_template(tree)
            self._template = sandbox.compile_bounded(tree)
        except TemplateSyntaxError as error:
            detail = _one_line(error.message or "")
            raise StartupError(f"{problem}: line {error.lineno}: {detail}") from error
        except (RecursionError, SyntaxError, ValueError) as error:
            # Jinja leaves some checks to Python: deep nesting, a {% break %} outside a loop.
            raise StartupError(problem) from error

    def render(self, messages: Sequence[tuple[str, str]]) -> str:
        """The conversation and the opening of the answer, with control tokens as their aliases."""
        turns = [{"role": role, "content": content} for role, content in messages]
        max_size = _BASE_OUTPUT + sum(
            _OUTPUT_PER_MESSAGE + _OUTPUT_PER_CHAR * len(content) for _, content in messages
        )
        try:
            rendered = render_bounded(
                self._template, {**self._variables, "messages": turns}, max_size
            )
            rendered.encode()  # A template can write half a surrogate pair, which is not text.
        except _RaisedByTemplateError as error:
            reason = _one_line(self._aliases.reveal(str(error)))
            raise ChatRejectedError(reason or _GENERIC_REASON) from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise ChatRejectedError(_GENERIC_REASON) from error
        return self._aliases.close_seams(rendered)


def _one_line(message: str) -> str:
    start = message.lstrip()[:_MAX_REASON_CHARS]
    return "".join(char if char.isprintable() else " " for char in start).strip()
