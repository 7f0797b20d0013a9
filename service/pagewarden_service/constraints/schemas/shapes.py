"""Sets of JSON values of one type, with their intersection and their complement.

A schema means a list of shapes: their union. A shape names its members' schemas and does not look
into them, so a recursive schema has a finite meaning.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, NamedTuple, Self, TypeVar

from pagewarden_service.constraints.schemas import patterns
from pagewarden_service.constraints.schemas import terminals as t
from pagewarden_service.constraints.schemas.document import Node, SchemaError
from pagewarden_service.constraints.schemas.terminals import Terminal

AllOf = tuple[Node, ...]  # a value must satisfy each; with none, any value does
NO_VALUE: AllOf = (Node(False, ""),)

_T = TypeVar("_T")


def merged(*groups: tuple[_T, ...]) -> tuple[_T, ...]:
    return tuple(dict.fromkeys(each for group in groups for each in group))


def _lower(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


@dataclass(frozen=True, slots=True, kw_only=True)
class Shape:
    # Set where the shape holds more values than it should. No grammar may be written from it.
    obstacle: SchemaError | None = None

    def meet(self, other: Any) -> Self | None:
        """The intersection with a shape of the same class, or None if that is plainly empty."""
        raise NotImplementedError

    def violations(self, node: Node) -> Iterator["Shape"]:
        """The rest of the type. `node` is to blame where that cannot be told."""
        raise NotImplementedError


def _unknown_opposite(node: Node, keyword: str) -> SchemaError:
    cause = f"not, if or a oneOf whose branches overlap would have to negate {keyword}"
    return SchemaError(str(node.refusal(cause)), "oneOf", "not", "if")


@dataclass(frozen=True, slots=True)
class Words(Shape):
    texts: tuple[str, ...] = ("null", "true", "false")

    def meet(self, other: Self) -> Self | None:
        texts = tuple(text for text in self.texts if text in other.texts)
        return replace(self, texts=texts) if texts else None

    def violations(self, node: Node) -> Iterator[Shape]:
        yield Words(tuple(text for text in Words().texts if text not in self.texts))


class Bound(NamedTuple):
    """A lower bound. An upper bound is kept as the lower bound of the negated number."""

    value: Fraction
    exclusive: bool
    as_read: Fraction  # by a validator that keeps integers, and rounds the rest to doubles

    def opposite(self) -> "Bound":
        return Bound(-self.value, not self.exclusive, -self.as_read)

    def first_multiple(self, step: Fraction) -> Fraction:
        steps = self.value / step
        return step * (math.floor(steps) + 1 if self.exclusive else math.ceil(steps))


@dataclass(frozen=True, slots=True)
class Numbers(Shape):
    low: Bound | None = None
    high: Bound | None = None
    step: Fraction | None = None
    not_steps: tuple[Fraction, ...] = ()
    integer: bool = False  # written with no point; the step is then whole

    @property
    def only_value(self) -> Fraction | None:
        low, high = self.low, self.high
        return low.value if low and high and low.value == -high.value else None

    def meet(self, other: Self) -> Self | None:
        low = max(filter(None, (self.low, other.low)), default=None)
        high = max(filter(None, (self.high, other.high)), default=None)
        step = self.step or other.step
        if self.step and other.step:
            numerator = math.lcm(self.step.numerator, other.step.numerator)
            step = Fraction(numerator, math.gcd(self.step.denominator, other.step.denominator))
        not_steps = merged(self.not_steps, other.not_steps)
        if not has_room(low, high, step) or any(step and step % each == 0 for each in not_steps):
            return None
        return type(self)(low, high, step, not_steps, self.integer or other.integer)

    def violations(self, node: Node) -> Iterator[Shape]:
        if self.low:
            yield Numbers(high=self.low.opposite())
        if self.high:
            yield Numbers(low=self.high.opposite())
        if self.step and (self.only_value is None or self.only_value % self.step):
            yield Numbers(not_steps=(self.step,))


def has_room(low: Bound | None, high: Bound | None, step: Fraction | None) -> bool:
    if low is None or high is None:
        return True
    if step:
        return low.first_multiple(step) <= -high.first_multiple(step)
    return low.value < -high.value or (
        low.value == -high.value and not (low.exclusive or high.exclusive)
    )


@dataclass(frozen=True, slots=True)
class Strings(Shape):
    least: int = 0
    most: int | None = None
    conditions: tuple[Terminal, ...] = ()
    formats: tuple[str, ...] = ()
    values: tuple[str, ...] | None = None

    def meet(self, other: Self) -> Self | None:
        least, most = max(self.least, other.least), _lower(self.most, other.most)
        conditions = merged(self.conditions, other.conditions)
        values = other.values if self.values is None else self.values
        if values is not None:
            allowed = set(values if other.values is None else other.values)
            values = tuple(
                each
                for each in values
                if each in allowed
                and least <= len(each) <= (len(each) if most is None else most)
                and all(t.matches(condition, patterns.spelling(each)) for condition in conditions)
            )
        if values == () or (most is not None and least > most):
            return None
        formats, obstacle = merged(self.formats, other.formats), self.obstacle or other.obstacle
        return type(self)(least, most, conditions, formats, values, obstacle=obstacle)

    def violations(self, node: Node) -> Iterator[Shape]:
        if self.least:
            yield Strings(most=self.least - 1)
        if self.most is not None:
            yield Strings(least=self.most + 1)
        for condition in self.conditions:
            yield Strings(conditions=(t.other_than(condition),))
        if self.values is not None:
            yield Strings(conditions=(t.other_than(patterns.one_of(self.values)),))
        if self.formats or self.obstacle:
            yield Strings(obstacle=_unknown_opposite(node, "format"))


class Contains(NamedTuple):
    node: Node
    least: int = 1
    most: int | None = None
    start: int = 0  # items before this one do not count


@dataclass(frozen=True, slots=True)
class Arrays(Shape):
    least: int = 0
    most: int | None = None
    prefix: tuple[AllOf, ...] = ()
    rest: AllOf = ()
    contains: tuple[Contains, ...] = ()
    unique: Node | None = None  # the schema that asks for it

    def item(self, index: int) -> AllOf:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def meet(self, other: Self) -> Self | None:
        least, most = max(self.least, other.least), _lower(self.most, other.most)
        if most is not None and least > most:
            return None
        places = range(max(len(self.prefix), len(other.prefix)))
        return type(self)(
            least,
            most,
            tuple(merged(self.item(index), other.item(index)) for index in places),
            merged(self.rest, other.rest),
            merged(self.contains, other.contains),
            self.unique or other.unique,
            obstacle=self.obstacle or other.obstacle,
        )

    def violations(self, node: Node) -> Iterator[Shape]:
        if self.least:
            yield Arrays(most=self.least - 1)
        if self.most is not None:
            yield Arrays(least=self.most + 1)
        for index, item in enumerate(self.prefix):
            for each in item:
                yield Arrays(least=index + 1, prefix=(*[()] * index, (each.opposite,)))
        for each in self.rest:
            yield Arrays(contains=(Contains(each.opposite, start=len(self.prefix)),))
        for wanted in self.contains:
            if wanted.least:
                yield Arrays(contains=(wanted._replace(least=0, most=wanted.least - 1),))
            if wanted.most is not None:
                yield Arrays(contains=(wanted._replace(least=wanted.most + 1, most=None),))
        if self.unique:
            yield Arrays(least=2, obstacle=_unknown_opposite(node, "uniqueItems"))


class KeyRule(NamedTuple):
    """A schema for the values of some keys: those that match `pattern`, or else all but some."""

    keyword: str
    node: Node
    pattern: Terminal | None = None
    spared_names: frozenset[str] = frozenset()
    spared_patterns: tuple[Terminal, ...] = ()

    def covers(self, matched: set[Terminal]) -> bool:
        if self.pattern:
            return self.pattern in matched
        return matched.isdisjoint(self.spared_patterns)


@dataclass(frozen=True, slots=True)
class Objects(Shape):
    least: int = 0
    most: int | None = None
    properties: Mapping[str, AllOf] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    rules: tuple[KeyRule, ...] = ()
    names: AllOf = ()
    listed: bool = False  # a schema lists properties, and says nothing of others

    def key_patterns(self) -> tuple[Terminal, ...]:
        return merged(*((r.pattern,) if r.pattern else r.spared_patterns for r in self.rules))

    def value(self, name: str) -> AllOf:
        nodes = self.properties.get(name, ())
        if rules := [rule for rule in self.rules if name not in rule.spared_names]:
            matched = {p for p in self.key_patterns() if t.matches(p, patterns.spelling(name))}
            return merged(nodes, tuple(rule.node for rule in rules if rule.covers(matched)))
        return nodes

    def meet(self, other: Self) -> Self | None:
        least, most = max(self.least, other.least), _lower(self.most, other.most)
        required = merged(self.required, other.required)
        if most is not None and max(least, len(required)) > most:
            return None
        properties = dict(self.properties)
        for name, nodes in other.properties.items():
            properties[name] = merged(properties[name], nodes) if name in properties else nodes
        rules, names = merged(self.rules, other.rules), merged(self.names, other.names)
        listed, obstacle = self.listed or other.listed, self.obstacle or other.obstacle
        return type(self)(
            least, most, properties, required, rules, names, listed, obstacle=obstacle
        )

    def violations(self, node: Node) -> Iterator[Shape]:
        if self.least:
            yield Objects(most=self.least - 1)
        if self.most is not None:
            yield Objects(least=self.most + 1)
        for name in self.required:
            yield Objects(properties={name: NO_VALUE})
        for name, nodes in self.properties.items():
            for each in nodes:
                yield Objects(properties={name: (each.opposite,)}, required=(name,))
        for rule in self.rules:
            yield Objects(obstacle=_unknown_opposite(node, rule.keyword))
        if self.names:
            yield Objects(obstacle=_unknown_opposite(node, "propertyNames"))


EVERYTHING: list[Shape] = [Words(), Numbers(), Strings(), Arrays(), Objects()]


def _other_types(shape: Shape) -> list[Shape]:
    return [each for each in EVERYTHING if type(each) is not type(shape)]


def or_another_type(shape: Shape) -> list[Shape]:
    """A keyword for one type says nothing of the others."""
    return [*_other_types(shape), shape]


def intersection(first: list[Shape], second: list[Shape]) -> list[Shape]:
    if first is EVERYTHING or second is EVERYTHING:
        return second if first is EVERYTHING else first
    return [met for a in first for b in second if type(a) is type(b) and (met := a.meet(b))]


def complement(shapes: list[Shape], node: Node) -> list[Shape]:
    """For shapes that were read from a schema's own keywords, not made by a complement."""
    rest = EVERYTHING
    for shape in shapes:
        rest = intersection(rest, [*_other_types(shape), *shape.violations(node)])
    return rest
