"""The dialect of Jinja that transformers gives chat templates."""

import functools
import json
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.utils import Namespace

from pagewarden_service.text.markers import SEARCHES, Markers
from pagewarden_service.text.sandbox import BoundedSandbox, bounded_join, through_filter


class RaisedByTemplateError(Exception):
    """Carries the message that a template gave to raise_exception."""


class ChatEnvironment(BoundedSandbox):
    """For one template."""

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self.filters["tojson"] = _to_json
        # No class is among these, because it would offer the template all of its attributes.
        self.globals.update(
            dict=_Dict(),
            namespace=lambda *args, **kwargs: _Namespace(*args, **kwargs),
            raise_exception=_raise_exception,
            strftime_now=lambda format: datetime.now().strftime(format),
        )
        del self.globals["lipsum"]  # Writes any amount of random filler in one call.

    def compile_with(self, tree: nodes.Template, markers: Markers) -> Template:
        """The template still reads by the real spellings, as in content.split('</think>')."""
        self._markers, replace = markers, self.filters["replace"]

        @functools.wraps(replace)
        def replace_found(state: Any, text: Any, old: Any, *args: Any, **kwargs: Any) -> Any:
            return replace(state, text, markers.as_found_in(str(text), old), *args, **kwargs)

        self.filters.update(replace=replace_found, _reveal=markers.reveal)
        self.filters["length"] = lambda v: len(markers.reveal(v) if isinstance(v, str) else v)
        for comparison in list(tree.find_all(nodes.Compare)):
            comparison.expr = through_filter("_reveal", comparison.expr)
            for other in comparison.ops:
                other.expr = through_filter("_reveal", other.expr)
        return self.compile_bounded(tree)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        text = getattr(function, "__self__", None)
        if isinstance(text, str) and args and function.__name__ in SEARCHES:
            args = (self._markers.as_found_in(text, args[0]), *args[1:])
        return super().call(context, function, *args, **kwargs)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Dict:
    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Namespace(Namespace):
    """Holds no name that starts with _, since Jinja and Python look such names up as hooks."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError
        super().__setitem__(name, value)


def _raise_exception(message: object) -> NoReturn:
    # Any other value would print as Python's view of it, class names included.
    raise RaisedByTemplateError(message if isinstance(message, str) else "")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Plain JSON, where Jinja's own filter would escape it for HTML."""
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return bounded_join(encoder.iterencode(value))
