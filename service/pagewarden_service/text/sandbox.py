"""Jinja's immutable sandbox, with limits on a rendering's time and size.

Time is checked at every loop turn, call, filter and operator, and so is the size of each result.
Operations that turn a small number into a huge value are checked before they run. A single call
into Python's own library is never interrupted.
"""

import functools
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_CPU_SECONDS = 5.0
_MAX_INTEGER_BITS = 4096
_SEQUENCES = (str, bytes, list, tuple)
# The filters and methods whose result grows with a numeric argument.
_PADDING = frozenset(
    {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "to_bytes", "zfill"}
)
_HUGE_FIELD_WIDTH = re.compile(r"[%:][-+ #<>^=.]{0,4}\d{7}")


class TemplateLimitError(Exception):
    """The rendering took too long or grew too large."""


class _Budget:
    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        # The thread's own time counts, so a busy server refuses nothing that an idle one takes.
        # The wall clock is cheaper to read, and never behind it.
        self._cpu_deadline = time.thread_time() + MAX_CPU_SECONDS
        self._wall_deadline = time.monotonic() + MAX_CPU_SECONDS

    def check(self, size: int = 0) -> None:
        if size > self._max_size or (
            time.monotonic() > self._wall_deadline and time.thread_time() > self._cpu_deadline
        ):
            raise TemplateLimitError


_budget: ContextVar[_Budget] = ContextVar("template_budget")


def _checked(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise TemplateLimitError
    _budget.get().check(len(value) if isinstance(value, _SEQUENCES) else 0)
    return value


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuses a filter or method of `subject` whose result is bound to be too large."""
    size = 0
    if name in _PADDING:
        size = max((argument for argument in arguments if isinstance(argument, int)), default=0)
    elif isinstance(subject, str):
        if name == "replace" and len(arguments) >= 2:
            size = subject.count(str(arguments[0])) * len(str(arguments[1]))
        elif name == "format" and _HUGE_FIELD_WIDTH.search(subject):
            raise TemplateLimitError
    _budget.get().check(size)


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja passes some filters its own state ahead of their subject.
    subject_at = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        _check_growth(name, args[subject_at], [*args[subject_at + 1 :], *kwargs.values()])
        return _checked(function(*args, **kwargs))

    return bounded


@pass_context  # Keeps Jinja from running it ahead, while compiling.
def _checkpoint(_context: Context, value: Any) -> Any:
    return _checked(value)


class _InsertCheckpoints(NodeTransformer):
    """Covers what the sandbox has no hook for: a loop's turns and the ~ operator."""

    def visit_For(self, node: nodes.For) -> nodes.Node:  # noqa: N802
        self.generic_visit(node)
        # The loop's condition runs for every item, even one that it then skips.
        node.test = self._through_checkpoint(node.test or nodes.Const(True))
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:  # noqa: N802
        return self._through_checkpoint(self.generic_visit(node))

    @staticmethod
    def _through_checkpoint(node: nodes.Node) -> nodes.Node:
        return nodes.Filter(node, "_checkpoint", [], [], None, None, lineno=node.lineno)


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it only renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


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


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Plain JSON, where Jinja's own filter would escape it for HTML."""
    _budget.get().check(indent if isinstance(indent, int) else 0)
    encoder = json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
    return _bounded_join(encoder.iterencode(value))


def _bounded_join(pieces: Iterable[str]) -> str:
    def counted() -> Iterator[str]:
        budget, size = _budget.get(), 0
        for piece in pieces:
            size += len(piece)
            budget.check(size)
            yield piece

    return "".join(counted())


class BoundedSandbox(ImmutableSandboxedEnvironment):
    """Has the settings, tags and filters that chat templates are written for."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})
    # Joins the output, and the body of every macro and {% set %}.
    concat = staticmethod(_bounded_join)

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        self.filters = {name: _bounded_filter(name, f) for name, f in self.filters.items()}
        self.filters.update(tojson=_to_json, _checkpoint=_checkpoint)
        self.globals["strftime_now"] = lambda format: datetime.now().strftime(format)
        # Functions, because a class would offer the template its attributes too.
        self.globals["dict"] = lambda *args, **kwargs: dict(*args, **kwargs)
        self.globals["namespace"] = lambda *args, **kwargs: _Namespace(*args, **kwargs)
        del self.globals["lipsum"]  # Writes any amount of filler in one call.

    def compile_bounded(self, tree: nodes.Template) -> Template:
        return self.from_string(_InsertCheckpoints().visit(tree).set_environment(self))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps str.format.
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        _check_growth(name, subject, [*args, *kwargs.values()])
        return _checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for sequence, times in ((left, right), (right, left)):
                if isinstance(sequence, _SEQUENCES) and isinstance(times, int):
                    _budget.get().check(len(sequence) * times)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            if (left.bit_length() - 1) * right > _MAX_INTEGER_BITS:
                raise TemplateLimitError
        elif operator == "%":
            _check_growth("format", left, [])
        return _checked(super().call_binop(context, operator, left, right))


def render_bounded(template: Template, variables: Mapping[str, Any], max_size: int) -> str:
    """Renders a template from compile_bounded. `max_size` is in characters."""
    previous = _budget.set(_Budget(max_size))
    try:
        return template.render(variables)
    finally:
        _budget.reset(previous)
