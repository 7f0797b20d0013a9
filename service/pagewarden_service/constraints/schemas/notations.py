"""The notations in which models write a call's arguments."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pagewarden_service.constraints.schemas import numbers, patterns
from pagewarden_service.constraints.schemas import terminals as t
from pagewarden_service.constraints.schemas.document import Node
from pagewarden_service.constraints.schemas.grammar import ObjectWriter, Writer, spellings
from pagewarden_service.constraints.schemas.rules import Option, Rule
from pagewarden_service.constraints.schemas.shapes import (
    EVERYTHING,
    NO_VALUE,
    AllOf,
    Arrays,
    KeyRule,
    Numbers,
    Objects,
    Shape,
    Strings,
    Words,
    merged,
)
from pagewarden_service.constraints.schemas.terminals import Terminal

_ANY = "(?s:.)"
_UNESCAPED = t.regex(r"[^\\]*")
_BARE_KEY = r'[^:,{}\[\]<>"\\\x00-\x1F]+'
_NO_OTHER_KEYS = KeyRule("additionalProperties", NO_VALUE[0])


class JsonArguments(Writer):
    """JSON, but the model invents no key beside those that a schema lists."""

    def arguments(self) -> Rule:
        return self.value(self.whole)

    def json_starts(self) -> dict[str | None, str]:
        return {}

    @property
    def whole(self) -> AllOf:
        return self.root, Node({"type": "object"}, "")

    def objects(self, shape: Objects) -> Iterator[Option]:
        return super().objects(_closed(shape))


class GemmaArguments(JsonArguments):
    """{key:1,other:Qraw textQ}, where Q is the rule `quote`, which the outline defines."""

    comma = '","'

    def string(self, shape: Strings) -> Rule:
        def options() -> Iterator[Option]:
            if (text := _raw(shape)) != t.NOTHING:
                yield ("quote", text, "quote")

        return self.rules.rule(shape, options)

    def member(self, name: str, nodes: AllOf) -> Option:
        if re.fullmatch(_BARE_KEY, name):
            return t.lark_string(f"{name}:"), self.value(nodes)
        return self.string(Strings(values=(name,))), '":"', self.value(nodes)

    def own_member(self, key: Terminal, nodes: AllOf) -> Option:
        if t.is_empty(bare := t.both(key, t.regex(_BARE_KEY))):
            return (self.value(NO_VALUE),)
        return t.sequence(bare, t.literal(":")), self.value(nodes)

    def objects(self, shape: Objects) -> Iterator[Option]:
        # The template sorts keys, so that is the order in which the model knows them.
        names = sorted(merged(tuple(shape.properties), shape.required), key=str.lower)
        in_order = {name: shape.properties.get(name, ()) for name in names}
        return super().objects(replace(shape, properties=in_order))


class BareArguments(JsonArguments):
    """Each argument in a <parameter=key> element: a string as it is, and anything else as JSON."""

    def arguments(self) -> Rule:
        def options() -> Iterator[Option]:
            elements = _Elements(self)
            for shape in self._shapes():
                yield from ObjectWriter(self, elements, shape).options("", "")

        self._sources[rule := self.rules.rule("arguments", options)] = self.whole
        return rule

    def json_starts(self) -> dict[str | None, str]:
        """By key, a regex for the start of a value that is no string. None is for other keys.

        A parser tells "10" from 10 by it, and so no string may begin that way.
        """
        shapes = self._shapes()
        names = merged(*(merged(tuple(shape.properties), shape.required) for shape in shapes))
        starts: dict[str | None, str] = {None: _json_start(EVERYTHING)}
        for name in names:
            values = (self.meanings.of_all(shape.value(name)) for shape in shapes)
            starts[name] = _json_start([each for value in values for each in value])
        return starts

    def _shapes(self) -> list[Objects]:
        shapes = [each for each in self.meanings.of_all(self.whole) if isinstance(each, Objects)]
        if obstacle := next((each.obstacle for each in shapes if each.obstacle), None):
            raise obstacle
        return list(map(_closed, shapes))


_END = r"\n<\x2Fparameter>\n"  # a regex for both Python and Lark, whose own delimiter is a slash
_PYTHONIC = {"null": "None", "true": "True", "false": "False"}  # as the templates write them


class _Elements:
    comma = ""

    def __init__(self, writer: BareArguments) -> None:
        self._writer, self._json_starts = writer, writer.json_starts()

    def member(self, name: str, nodes: AllOf) -> Option:
        value = self._value(NO_VALUE if ">\n" in name else nodes, self._json_starts.get(name))
        return t.lark_string(f"<parameter={name}>\n"), value

    def own_member(self, key: Terminal, nodes: AllOf) -> Option:
        bare = t.both(key, t.regex(_BARE_KEY))
        tag = t.sequence(t.literal("<parameter="), bare, t.literal(">\n"))
        return tag, self._value(NO_VALUE if t.is_empty(bare) else nodes, None)

    def _value(self, nodes: AllOf, json_start: str | None) -> Rule:
        start = self._json_starts[None] if json_start is None else json_start
        return self._writer.rules.rule((nodes, start), partial(self._options, nodes, start))

    def _options(self, nodes: AllOf, json_start: str) -> Iterator[Option]:
        """The end is part of a value's terminal, since the lexer never goes back on a string."""
        end = t.regex(_END)
        for shape in self._writer.meanings.of_all(nodes):
            if shape.obstacle:
                raise shape.obstacle
            if isinstance(shape, Strings):
                text = t.both(_raw(shape), t.other_than(t.regex(f"{_ANY}*{_END[:-2]}{_ANY}*")))
                whole = t.sequence(text, end)
                if json_start:
                    whole = t.both(whole, t.other_than(t.regex(f"(?:{json_start}){_ANY}*")))
                if not t.is_empty(whole):
                    yield (whole,)
            elif isinstance(shape, Words):
                yield from ((t.sequence(t.literal(w, _PYTHONIC[w]), end),) for w in shape.texts)
            elif isinstance(shape, Arrays | Objects):
                yield from ((*option, end) for option in self._writer.containers(shape))
            elif isinstance(shape, Numbers) and (n := numbers.number_symbol(shape)) != t.NOTHING:
                yield (n, end) if isinstance(n, str) else (t.sequence(n, end),)


def _json_start(shapes: list[Shape]) -> str:
    starts = []
    for shape in shapes:
        if isinstance(shape, Words):
            starts += [f"(?:{word}|{_PYTHONIC[word]}){_END}" for word in shape.texts]
        elif isinstance(shape, Numbers):
            starts += [rf"-?[0-9]+(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?{_END}", "[-+.eE0-9]{32}"]
        elif not isinstance(shape, Strings):
            starts.append(r"\[" if isinstance(shape, Arrays) else r"\{")
    return "|".join(dict.fromkeys(starts))


def _closed(shape: Objects) -> Objects:
    names = frozenset(shape.properties).union(shape.required)
    if not shape.listed or shape.rules or shape.names or shape.least > len(names):
        return shape
    return replace(shape, rules=(_NO_OTHER_KEYS._replace(spared_names=names),))


def _raw(shape: Strings) -> Terminal:
    """The strings of a shape, with no escapes."""
    if shape.formats or (shape.conditions and shape.values is None):
        # Patterns speak of JSON's spelling, which is the string itself while it has no escape.
        text = t.both(spellings(shape), _UNESCAPED)
        return t.NOTHING if t.is_empty(text) else text
    if shape.values is not None:
        return t.literal(*shape.values)
    return t.regex(_ANY + patterns.repeats(shape.least, shape.most))


NOTATIONS = {"json": JsonArguments, "gemma": GemmaArguments, "bare": BareArguments}
