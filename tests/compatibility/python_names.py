"""The facts about the Python client's public names: their members, bases and signatures."""

import inspect
import re
import typing
from importlib import import_module
from inspect import Parameter

import pagewarden
from pagewarden import errors

_GENERATED = ("pagewarden.v1.inference_pb2", "pagewarden.v1.inference_pb2_grpc")
_MADE_BY_CLIENTS = (pagewarden.Stream, pagewarden.AsyncStream)  # their constructors are private
_PROTOCOL = re.compile(r"__(a?(iter|next|enter|exit)|call)__")
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def python_facts():
    for name in _GENERATED:
        yield f"python {import_module(name).__name__}"
    yield from _module_facts(errors, described=())
    yield from _module_facts(pagewarden, described=errors.__all__)


def _module_facts(module, described):
    for name in module.__all__:
        value, path = getattr(module, name), f"python {module.__name__}.{name}"
        yield path
        if name in described:
            continue
        if inspect.isfunction(value):
            yield from _function_facts(path, value, skip=0)
        elif inspect.isclass(value) and _is_ours(value):
            yield from _class_facts(path, value)


def _is_ours(kind):
    """Not generated, and not a library's."""
    return kind.__module__.startswith("pagewarden.") and ".v1." not in kind.__module__


def _class_facts(path, kind):
    for base in kind.__mro__[1:-1]:
        if issubclass(base, Exception):
            yield f"{path} is a {base.__name__}"
    # What an error inherits is among its base's facts.
    for base in [kind] if issubclass(kind, Exception) else filter(_is_ours, kind.__mro__):
        assigned = re.findall(r"self\.(\w+)(?::[^=\n]+)? = ", inspect.getsource(base))
        for name in {*vars(base), *inspect.get_annotations(base), *assigned}:
            member = inspect.getattr_static(kind, name, None)
            if name == "__init__" and kind not in _MADE_BY_CLIENTS:
                yield from _function_facts(path, member, skip=1)
            elif _PROTOCOL.fullmatch(name):
                yield f"{path}.{name}"
            elif not name.startswith("_"):
                yield f"{path}.{name}"
                if inspect.isfunction(member):
                    yield from _function_facts(f"{path}.{name}", member, skip=1)
                else:
                    yield f"{path}.{name} is a value"


def _function_facts(path, function, skip):
    yield f"{path} is {'awaited' if inspect.iscoroutinefunction(function) else 'called'}"
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    for position, each in enumerate(parameters, start=1):
        if each.kind is Parameter.VAR_KEYWORD:
            # The type's own members are facts too.
            named = [options.__name__ for options in typing.get_args(each.annotation)]
            yield f"{path} takes the keywords of {''.join(named) or 'its base'}"
            continue
        if each.kind is not Parameter.POSITIONAL_ONLY:
            yield f"{path} takes {each.name}"
        if each.kind in _POSITIONAL:
            yield f"{path} takes {each.name} at position {position}"
        if each.default is Parameter.empty:
            yield f"{path} requires {each.name}"
        else:
            yield f"{path} defaults {each.name} to {each.default!r}"
