"""Lays out a conversation with the checkpoint's chat template."""

from collections.abc import Collection, Mapping, Sequence

from jinja2 import TemplateSyntaxError

from pagewarden_engine.api import TemplateSource
from pagewarden_engine.errors import StartupError
from pagewarden_service.text.markers import Markers
from pagewarden_service.text.sandbox import render_bounded
from pagewarden_service.text.template_language import ChatEnvironment, RaisedByTemplateError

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


class ChatTemplate:
    """A compiled template, which several threads may render at once."""

    def __init__(
        self, source: TemplateSource, named_tokens: Mapping[str, str], tokens: Collection[str]
    ) -> None:
        """Those of the `tokens` that the template writes become its markers."""
        environment = ChatEnvironment()
        problem = f"{source.origin}: the chat template does not compile"
        try:
            tree = environment.parse(source.text)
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

    def render(self, messages: Sequence[tuple[str, str]]) -> str:
        """The conversation and the opening of the answer, with markers as their aliases."""
        turns = [{"role": role, "content": content} for role, content in messages]
        max_size = _BASE_OUTPUT + sum(
            _OUTPUT_PER_MESSAGE + _OUTPUT_PER_CHAR * len(content) for _, content in messages
        )
        try:
            rendered = render_bounded(
                self._template, {**self._variables, "messages": turns}, max_size
            )
            rendered.encode()  # A template can write half a surrogate pair, which is not text.
        except RaisedByTemplateError as error:
            reason = _one_line(self.markers.reveal(str(error)))
            raise ChatRejectedError(reason or _GENERIC_REASON) from None
        except Exception as error:  # A template is a program, and can raise anything.
            raise ChatRejectedError(_GENERIC_REASON) from error
        return self.markers.close_seams(rendered)


def _one_line(message: str) -> str:
    start = message.lstrip()[:_MAX_REASON_CHARS]
    return "".join(char if char.isprintable() else " " for char in start).strip()
