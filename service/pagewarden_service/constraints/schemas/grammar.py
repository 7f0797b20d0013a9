"""Writes the grammar of a schema's shapes: JSON on one line, with no whitespace to choose."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Protocol

from pagewarden_service.constraints.schemas import numbers, patterns
from pagewarden_service.constraints.schemas import terminals as t
from pagewarden_service.constraints.schemas.document import (
    Document,
    Node,
    SchemaError,
    parse_schema,
)
from pagewarden_service.constraints.schemas.formats import FORMATS
from pagewarden_service.constraints.schemas.meaning import Meanings
from pagewarden_service.constraints.schemas.rules import Option, Rule, Rules, rules_in
from pagewarden_service.constraints.schemas.shapes import (
    AllOf,
    Arrays,
    Numbers,
    Objects,
    Shape,
    Strings,
    Words,
    merged,
)
from pagewarden_service.constraints.schemas.terminals import Terminal

_MOST_OPTIONAL = 400  # each takes four of the 2,000 items that llguidance holds at one place
_MOST_UNIQUE = 8  # there is a rule for each subset of the values


def schema_grammar(text: str) -> str:
    """Lark that matches only valid values. Raises SchemaError."""
    document = Document(parse_schema(text))
    writer = Writer(document, "start")
    return writer.lark(writer.value((document.root,)))


class Writer:
    """Writes JSON. A subclass spells strings and members in another notation."""

    comma = '", "'

    def __init__(self, document: Document, name: str) -> None:
        self.root, self.meanings, self.rules = document.root, Meanings(document), Rules(name)
        self._sources: dict[Rule, AllOf] = {}
        self._scalars: dict[Shape, Terminal | Rule | str] = {}

    def value(self, nodes: AllOf) -> Rule:
        rule = self.rules.rule(nodes, partial(self._options, nodes))
        self._sources[rule] = nodes
        return rule

    def lark(self, start: Rule) -> str:
        self.rules.finish()
        if start.live:
            return self.rules.lark(start)
        node = self._culprit(start) or self.root
        keywords = list(node.schema) if isinstance(node.schema, dict) else []
        listed = f" ({', '.join(keywords)})" if keywords else ""
        problem = f"allows no value that can be written{node.place}{listed}"
        raise SchemaError(problem, *reversed(keywords), node=node)

    def string(self, shape: Strings) -> Terminal | Rule:
        return t.quoted(spellings(shape))

    def member(self, name: str, nodes: AllOf) -> Option:
        return t.lark_string(f'"{patterns.spelling(name)}"'), '": "', self.value(nodes)

    def own_member(self, key: Terminal, nodes: AllOf) -> Option:
        """One whose key the model chooses, of these spellings."""
        return t.quoted(key), '": "', self.value(nodes)

    def objects(self, shape: Objects) -> Iterator[Option]:
        return ObjectWriter(self, self, shape).options('"{"', '"}"')

    def containers(self, shape: Arrays | Objects) -> Iterator[Option]:
        if isinstance(shape, Arrays):
            return _ArrayWriter(self, shape).options()
        return self.objects(shape)

    def _culprit(self, rule: Rule) -> Node | None:
        """The innermost schema on a path of rules that match nothing."""
        seen, node = {rule}, None
        while True:
            node = next((each for each in self._sources.get(rule, ()) if each.path), node)
            needs = (need for option in rule.options for need in rules_in(option))
            if not (dead := [need for need in needs if not need.live and need not in seen]):
                return node
            seen.add(rule := dead[0])

    def _options(self, nodes: AllOf) -> Iterator[Option]:
        scalars = []
        for shape in self.meanings.of_all(nodes):
            if shape.obstacle:
                raise shape.obstacle
            if isinstance(shape, Arrays | Objects):
                yield from self.containers(shape)
            elif isinstance(spelled := self._scalar(shape), Terminal):
                scalars.append(spelled)
            else:
                yield (spelled,)
        if (scalar := t.either(*scalars)) != t.NOTHING:
            yield (scalar,)

    def _scalar(self, shape: Shape) -> Terminal | Rule | str:
        if shape not in self._scalars:
            match shape:
                case Words():
                    self._scalars[shape] = t.literal(*shape.texts)
                case Numbers():
                    self._scalars[shape] = numbers.number_symbol(shape)
                case Strings():
                    self._scalars[shape] = self.string(shape)
        return self._scalars[shape]


class Members(Protocol):
    """How an object's members are spelled."""

    comma: str

    def member(self, name: str, nodes: AllOf) -> Option: ...

    def own_member(self, key: Terminal, nodes: AllOf) -> Option: ...


def spellings(shape: Strings) -> Terminal:
    """What may stand between JSON's quotes."""
    if shape.obstacle:
        raise shape.obstacle
    conditions = [patterns.search(f"^({FORMATS[name]})$") for name in shape.formats]
    if shape.values is None:
        text = patterns.free_text(shape.least, shape.most)
        conditions += shape.conditions
    else:
        text = patterns.one_of(shape.values)
    text = t.both(text, *conditions)
    return t.NOTHING if conditions and t.is_empty(text) else text


def _list_of(item: Rule, comma: str, least: int, most: int | None) -> Option:
    """At least one. llguidance repeats without a rule for each count."""
    more = patterns.repeats(max(least - 1, 0), None if most is None else most - 1)
    return (item,) if most == 1 else (item, "(", comma, item, f"){more}")


class _ArrayWriter:
    """A state is the number of items written, and how many of them each `contains` has counted."""

    def __init__(self, writer: Writer, shape: Arrays) -> None:
        self._writer, self._shape = writer, shape
        # From this index on, one item is like another.
        self._uniform = max([len(shape.prefix), *(wanted.start for wanted in shape.contains)])
        self._most = shape.most
        if any(node.schema is node.negated for node in shape.rest):  # the schema `false`
            self._most = min(len(shape.prefix), self._uniform if shape.most is None else shape.most)

    def options(self) -> Iterator[Option]:
        counts = (0,) * len(self._shape.contains)
        if self._may_end(0, counts):
            yield ('"["', '"]"')
        if self._shape.unique and (self._most is None or self._most > 1):
            yield ('"["', self._unique_items(0, self._few_values()), '"]"')
        else:
            yield ('"["', self._items(0, counts), '"]"')

    def _may_end(self, index: int, counts: tuple[int, ...]) -> bool:
        found = zip(self._shape.contains, counts, strict=True)
        return index >= self._shape.least and all(n >= wanted.least for wanted, n in found)

    def _items(self, index: int, counts: tuple[int, ...]) -> Rule:
        if self._most is None:
            index = min(index, max(self._uniform, self._shape.least))
        return self._writer.rules.rule((self, index, counts), partial(self._next, index, counts))

    def _next(self, index: int, counts: tuple[int, ...]) -> Iterator[Option]:
        shape, most = self._shape, self._most
        if most is not None and index >= most:
            return
        ways = [list(self._ways(index, *each)) for each in enumerate(counts)]
        settled = all(len(each) == 1 for each in ways) and self._may_end(shape.least, counts)
        for way in itertools.product(*ways):
            item = self._writer.value(merged(shape.item(index), *(nodes for nodes, _ in way)))
            after = tuple(count for _, count in way)
            if settled and index >= self._uniform:
                room = None if most is None else most - index
                yield _list_of(item, self._writer.comma, shape.least - index, room)
                continue
            yield (item, self._writer.comma, self._items(index + 1, after))
            if self._may_end(index + 1, after):
                yield (item,)

    def _ways(self, index: int, which: int, count: int) -> Iterator[tuple[AllOf, int]]:
        """What the next item may be for one `contains`, and the count after it."""
        node, least, most, start = self._shape.contains[which]
        yield (() if index < start or most is None else (node.opposite,)), count
        if index >= start and count < (least if most is None else most):
            yield (node,), count + 1

    def _few_values(self) -> tuple[Terminal | Rule, ...]:
        shape, values = self._shape, list[Terminal | Rule]()
        assert shape.unique
        need = f"uniqueItems needs an enum of at most {_MOST_UNIQUE} items"
        refusal = shape.unique.refusal(need, "uniqueItems")
        for each in self._writer.meanings.of_all(shape.rest):
            if isinstance(each, Strings) and each.values and not each.formats:
                values += [self._writer.string(Strings(values=(text,))) for text in each.values]
            elif isinstance(each, Numbers) and each.integer and each.only_value is not None:
                values.append(numbers.number_terminal(each))
            elif isinstance(each, Words):
                values += map(t.literal, each.texts)
            else:
                raise refusal
        if shape.prefix or shape.contains or len(values) > _MOST_UNIQUE:
            raise refusal
        return tuple(value for value in dict.fromkeys(values) if value != t.NOTHING)

    def _unique_items(self, index: int, unused: tuple[Terminal | Rule, ...]) -> Rule:
        def options() -> Iterator[Option]:
            for value in unused if self._most is None or index < self._most else ():
                others = tuple(each for each in unused if each != value)
                yield (value, self._writer.comma, self._unique_items(index + 1, others))
                if self._may_end(index + 1, ()):
                    yield (value,)

        return self._writer.rules.rule((self, unused), options)


class ObjectWriter:
    """Named keys come in order, then the model's own. A state counts the optional ones written."""

    def __init__(self, writer: Writer, notation: Members, shape: Objects) -> None:
        self._writer, self._notation, self._shape = writer, notation, shape
        self._required = set(shape.required)
        self._least = max(shape.least - len(self._required), 0)
        self._most = None if shape.most is None else shape.most - len(self._required)

        keys = [each for each in writer.meanings.of_all(shape.names) if isinstance(each, Strings)]
        self._keys = t.either(*map(spellings, keys))
        self._names = merged(tuple(shape.properties), shape.required)
        if self._least > 1:
            self._names = merged(self._names, *(each.values or () for each in keys))
        self._end_from = max(
            (i + 1 for i, n in enumerate(self._names) if n in self._required), default=0
        )
        self._own = writer.rules.rule((self, "own"), self._own_members)

    def options(self, opening: str, closing: str) -> Iterator[Option]:
        optional = len(self._names) - len(self._required)
        if optional > _MOST_OPTIONAL:
            raise SchemaError(f"has an object with more than {_MOST_OPTIONAL} optional properties")
        # The model could repeat a key of its own, so they count as one.
        if self._least > optional + 1:
            raise SchemaError(
                "cannot be enforced: minProperties, or the negation of maxProperties or of an "
                "object's const, counts on keys that it does not name",
                "minProperties",
            )
        if self._may_end(0, 0):
            yield (opening, closing)
        yield (opening, self._members(0, 0), closing)

    def _may_end(self, index: int, count: int) -> bool:
        return index >= self._end_from and count >= self._least

    def _members(self, index: int, count: int) -> Rule:
        return self._writer.rules.rule((self, index, count), partial(self._next, index, count))

    def _after(self, index: int, count: int) -> Rule:
        if self._most is None:
            count = min(count, self._least)
        options: list[Option] = [(self._notation.comma, self._members(index, count))]
        options += [()] * self._may_end(index, count)
        return self._writer.rules.rule((self, "after", index, count), lambda: options)

    def _next(self, index: int, count: int) -> Iterator[Option]:
        room = None if self._most is None else self._most - count
        if index == len(self._names):
            if room != 0 and count + 1 >= self._least:
                yield _list_of(self._own, self._notation.comma, 1, room)
            return
        run = list(itertools.takewhile(self._required.__contains__, self._names[index:]))
        if not run:
            yield (self._members(index + 1, count),)
            if room == 0:
                return
            run, count = [self._names[index]], count + 1
        if self._shape.names and not all(t.matches(self._keys, patterns.spelling(n)) for n in run):
            return
        parts: list[Rule | Terminal | str] = []
        for name in run:
            parts += [self._notation.comma, *self._notation.member(name, self._shape.value(name))]
        yield (*parts[1:], self._after(index + len(run), count))

    def _own_members(self) -> Iterator[Option]:
        """An option for each set of patterns that one key can match."""
        shape = self._shape
        kinds: list[tuple[set[Terminal], list[Terminal]]] = [(set(), [self._keys])]
        for pattern in shape.key_patterns():
            kinds = [
                (matched | extra, [*conditions, condition])
                for matched, conditions in kinds
                for extra, condition in (({pattern}, pattern), (set(), t.other_than(pattern)))
                if not t.is_empty(t.both(*conditions, condition))
            ]
        for matched, conditions in kinds:
            nodes = merged(tuple(rule.node for rule in shape.rules if rule.covers(matched)))
            if not self._writer.meanings.of_all(nodes):
                continue
            if self._names:
                conditions.append(t.other_than(patterns.one_of(self._names)))
            key = t.both(*conditions)
            if not ((shape.names or shape.key_patterns()) and t.is_empty(key)):
                yield self._notation.own_member(key, nodes)
