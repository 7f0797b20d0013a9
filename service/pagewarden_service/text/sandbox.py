"""Jinja's immutable sandbox, with limits on a rendering's time and size.

A template runs in the server's process, where one without limits would hold up or end every
request. Time and size are checked at each loop turn, assignment, call and filter. What turns a
small number into a huge value is checked before it runs, since it cannot be interrupted.
"""

import functools
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

from jinja2 import Template, nodes
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_CPU_SECONDS = 5.0
_MAX_INTEGER_BITS = 4096
_SEQUENCES = (str, bytes, list, tuple)
_PADS = re.compile("batch|center|expandtabs|indent|[lr]just|slice|to_bytes|tojson|zfill")
_HUGE_FIELD_WIDTH = re.compile(r"[%:][-+ #<>^=.]{0,4}\d{7}")

# The largest size, and the deadlines by the wall clock and by the thread's own time.
_limits: ContextVar[tuple[int, float, float]] = ContextVar("template_limits")


class TemplateLimitError(Exception):
    """The rendering took too long or grew too large."""


def _check(size: int) -> None:
    max_size, wall_deadline, cpu_deadline = _limits.get()
    # The thread's own time counts, so a busy server refuses nothing that an idle one takes.
    # The wall clock is cheaper to read, and never behind it.
    if size > max_size or (time.monotonic() > wall_deadline and time.thread_time() > cpu_deadline):
        raise TemplateLimitError


def _checked(value: Any) -> Any:
    if isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
        raise TemplateLimitError
    _check(len(value) if isinstance(value, _SEQUENCES) else 0)
    return value


def _check_ahead(name: str, operands: Iterable[Any]) -> None:
    """Refuses an operator, filter or method whose result is bound to be too large."""
    match name, *map(_checked, operands):
        case ("*", int(times), items) | ("*", items, int(times)) if isinstance(items, _SEQUENCES):
            _check(times * len(items))
        case "**", int(base), int(power) if (base.bit_length() - 1) * power > _MAX_INTEGER_BITS:
            raise TemplateLimitError
        case "%" | "format", str(text), *_ if _HUGE_FIELD_WIDTH.search(text):
            raise TemplateLimitError
        case "replace", str(text), old, new, *_:
            _check(text.count(str(old)) * len(str(new)))
        case _, _, *arguments if _PADS.fullmatch(name):
            _check(max((each for each in arguments if isinstance(each, int)), default=0))


def _bounded_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja passes some filters its own state ahead of their subject.
    subject_at = 1 if hasattr(function, "jinja_pass_arg") else 0

    @functools.wraps(function)
    def bounded(*args: Any, **kwargs: Any) -> Any:
        _check_ahead(name, (*args[subject_at:], *kwargs.values()))
        return function(*args, **kwargs)

    return bounded


def bounded_join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        _check(size := size + len(piece))
        kept.append(piece)
    return "".join(kept)


def through_filter(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class BoundedSandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    # Joins the output, and the body of every macro and {% set %}.
    concat = staticmethod(bounded_join)

    def compile_bounded(self, tree: nodes.Template) -> Template:
        self.filters = {name: _bounded_filter(name, f) for name, f in self.filters.items()}
        self.filters["_checked"] = _checked
        for loop in tree.find_all(nodes.For):
            # The condition runs for every item, even one that it then skips.
            loop.test = through_filter("_checked", loop.test or nodes.Const(True))
        for assignment in tree.find_all(nodes.Assign):
            assignment.node = through_filter("_checked", assignment.node)
        for block in tree.find_all(nodes.With):
            block.values = [through_filter("_checked", value) for value in block.values]
        tree.set_environment(self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # The sandbox wraps str.format.
        name, subject = getattr(method, "__name__", ""), getattr(method, "__self__", None)
        _check_ahead(name, (subject, *args, *kwargs.values()))
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _check_ahead(operator, (left, right))
        return super().call_binop(context, operator, left, right)


def render_bounded(template: Template, variables: Mapping[str, Any], max_size: int) -> str:
    """Renders a template from compile_bounded. `max_size` is in characters."""
    deadlines = time.monotonic() + MAX_CPU_SECONDS, time.thread_time() + MAX_CPU_SECONDS
    previous = _limits.set((max_size, *deadlines))
    try:
        return template.render(variables)
    finally:
        _limits.reset(previous)
