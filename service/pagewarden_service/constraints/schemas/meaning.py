"""Works out which values a schema allows, through its references and its logic."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import reduce

from pagewarden_service.constraints.schemas import assertions
from pagewarden_service.constraints.schemas import terminals as t
from pagewarden_service.constraints.schemas.document import REFERENCES, Document, Node, SchemaError
from pagewarden_service.constraints.schemas.keywords import check_keywords
from pagewarden_service.constraints.schemas.patterns import any_text
from pagewarden_service.constraints.schemas.shapes import (
    EVERYTHING,
    NO_VALUE,
    AllOf,
    Arrays,
    Numbers,
    Objects,
    Shape,
    Strings,
    complement,
    intersection,
    or_another_type,
)
from pagewarden_service.constraints.schemas.unevaluated import unevaluated_terms

_DEPENDENCIES = ("dependentRequired", "dependentSchemas", "dependencies")
_LOOK_DEPTH = 3  # of members, in a proof that a shape is empty

_Tags = dict[str | None, set[Hashable]]


class _CircularError(SchemaError):
    pass


class Meanings:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._known: dict[Node, list[Shape] | None] = {}  # None while it is being worked out
        self._known_empty: dict[tuple[AllOf, int], bool] = {}

    def of_all(self, nodes: AllOf) -> list[Shape]:
        return reduce(self._meet, map(self.of, nodes), EVERYTHING)

    def of(self, node: Node) -> list[Shape]:
        if isinstance(node.schema, bool):
            return EVERYTHING if node.schema != node.negated else []
        if node not in self._known:
            check_keywords(node, self._document.referenced_names)
            self._known[node] = None
            try:
                self._known[node] = self._failing(node) if node.negated else self._passing(node)
            except _CircularError:
                del self._known[node]
                raise
        if (shapes := self._known[node]) is None:
            problem = f"has a $ref{node.place} that leads back to itself"
            raise _CircularError(problem, *REFERENCES, "allOf", "anyOf", "oneOf", node=node)
        return shapes

    def _passing(self, node: Node) -> list[Shape]:
        schema = node.schema
        own = assertions.typed_shapes(self._document, node)
        own = reduce(intersection, unevaluated_terms(self._document, node), own)
        # A tag's default leaves it out of `required`, but a reader needs it to pick the branch.
        if isinstance(named := schema.get("discriminator"), dict) and "propertyName" in named:
            own = intersection(
                own, or_another_type(Objects(required=(str(named["propertyName"]),)))
            )
        # The order of the terms is that of the properties.
        terms = [] if "properties" in schema else [own]
        for keyword in schema:
            terms += [own] if keyword == "properties" else self._terms(node, keyword, own)
        return reduce(self._meet, terms)

    def _terms(self, node: Node, keyword: str, context: list[Shape]) -> Iterator[list[Shape]]:
        """What a value must be in, for one keyword. It is known to be in `context`."""
        if keyword in ("const", "enum"):
            yield _literals(node, keyword)
        elif keyword == "allOf" or keyword in REFERENCES:
            yield from map(self.of, self._document.branches(node, keyword))
        elif keyword == "anyOf":
            yield [
                shape
                for branch in self._document.branches(node, keyword)
                for shape in self.of(branch)
            ]
        elif keyword == "oneOf":
            yield self._exactly_one(self._document.branches(node, keyword), context)
        elif keyword == "not":
            yield self.of(self._document.child(node, keyword).opposite)
        elif keyword == "if" and ("then" in node.schema or "else" in node.schema):
            yield [
                shape
                for condition, outcome in self._cases(node)
                for shape in self.of_all((condition, *outcome))
            ]
        elif keyword in _DEPENDENCIES:
            for name, needed in self._dependencies(node, keyword):
                absent = or_another_type(Objects(properties={name: NO_VALUE}))
                yield absent + self._meet([Objects(required=(name,))], self.of(needed))

    def _failing(self, node: Node) -> list[Shape]:
        shapes = complement(assertions.typed_shapes(self._document, node), node).copy()
        for term in unevaluated_terms(self._document, node):
            shapes += complement(term, node)
        for keyword in node.schema:
            for term in self._failures(node, keyword):
                shapes += term
        return shapes

    def _failures(self, node: Node, keyword: str) -> Iterator[list[Shape]]:
        if keyword in ("const", "enum"):
            yield complement(_literals(node, keyword), node)
        elif keyword == "allOf" or keyword in REFERENCES:
            yield from (
                self.of(branch.opposite) for branch in self._document.branches(node, keyword)
            )
        elif keyword in ("anyOf", "oneOf"):
            branches = self._document.branches(node, keyword)
            yield self.of_all(tuple(branch.opposite for branch in branches))
            if keyword == "oneOf":
                yield from map(self.of_all, itertools.combinations(branches, 2))
        elif keyword == "not":
            yield self.of(self._document.child(node, keyword))
        elif keyword == "if":
            for condition, outcome in self._cases(node):
                yield from (self.of_all((condition, each.opposite)) for each in outcome)
        elif keyword in _DEPENDENCIES:
            for name, needed in self._dependencies(node, keyword):
                yield self._meet([Objects(required=(name,))], self.of(needed.opposite))

    def _cases(self, node: Node) -> Iterator[tuple[Node, AllOf]]:
        condition = self._document.child(node, "if")
        yield condition, assertions.constraint(self._document, node, "then")
        yield condition.opposite, assertions.constraint(self._document, node, "else")

    def _dependencies(self, node: Node, keyword: str) -> Iterator[tuple[str, Node]]:
        for name, needed in node.schema[keyword].items():
            child = self._document.child(node, keyword, name)
            yield name, Node({"required": needed}, child.path) if type(needed) is list else child

    def _exactly_one(self, branches: list[Node], context: list[Shape]) -> list[Shape]:
        """Negates a branch only where it overlaps another, since not every branch can be."""
        tags = [self._tags(intersection(context, self.of(branch))) for branch in branches]
        shapes = []
        for branch, rivals in zip(branches, _rivals(tags), strict=True):
            alone = self.of(branch)
            for other in map(branches.__getitem__, rivals):
                shared = intersection(intersection(context, alone), self.of(other))
                if not all(map(self._is_empty, shared)):
                    alone = self._meet(alone, self.of(other.opposite))
            shapes += alone
        return shapes

    def _tags(self, shapes: list[Shape]) -> _Tags:
        """The few values that the whole (None) or a required member can take: a quick proof."""
        places: dict[str | None, list[Shape]] = {None: shapes}
        if len(shapes) == 1 and isinstance(only := shapes[0], Objects):
            places = {name: self._peek(only.value(name)) for name in only.required}
        return {place: values for place, each in places.items() if (values := _few_values(each))}

    def _meet(self, first: list[Shape], second: list[Shape]) -> list[Shape]:
        """Drops what is empty once there are alternatives, or they would multiply."""
        shapes = intersection(first, second)
        if len(shapes) < 2 or shapes is first or shapes is second:
            return shapes
        return [shape for shape in shapes if not self._is_empty(shape)]

    def _is_empty(self, shape: Shape, depth: int = _LOOK_DEPTH) -> bool:
        """True only with a proof."""
        members: Iterator[AllOf] = iter(())
        if isinstance(shape, Strings) and shape.conditions and shape.values is None:
            return t.is_empty(t.both(any_text(shape.least, shape.most), *shape.conditions))
        if isinstance(shape, Objects):
            members = map(shape.value, shape.required)
        elif isinstance(shape, Arrays):
            members = map(shape.item, range(min(shape.least, len(shape.prefix) + 1)))
        return depth > 0 and any(self._allows_nothing(member, depth - 1) for member in members)

    def _allows_nothing(self, nodes: AllOf, depth: int) -> bool:
        if (nodes, depth) not in self._known_empty:
            empty = all(self._is_empty(shape, depth) for shape in self._peek(nodes))
            self._known_empty[nodes, depth] = empty
        return self._known_empty[nodes, depth]

    def _peek(self, nodes: AllOf) -> list[Shape]:
        """A member may refer to the very schema that is being worked out."""
        try:
            return reduce(intersection, map(self.of, nodes), EVERYTHING)
        except _CircularError:
            return EVERYTHING


def _literals(node: Node, keyword: str) -> list[Shape]:
    value = node.schema[keyword]
    return assertions.literal_shapes(value if keyword == "enum" else [value], node)


def _few_values(shapes: list[Shape]) -> set[Hashable]:
    values = set[Hashable]()
    for shape in shapes:
        if isinstance(shape, Strings) and shape.values:
            values.update(shape.values)
        elif isinstance(shape, Numbers) and shape.only_value is not None:
            values.add(shape.only_value)
        else:
            return set()
    return values


def _rivals(tags: list[_Tags]) -> Iterator[list[int]]:
    """For each branch, the others that its tags do not rule out, without trying every pair."""
    everyone = set(range(len(tags)))
    untagged: dict[str | None, set[int]] = defaultdict(everyone.copy)
    owners: dict[tuple[str | None, Hashable], set[int]] = defaultdict(set)
    for index, own in enumerate(tags):
        for place, values in own.items():
            untagged[place].remove(index)
            for value in values:
                owners[place, value].add(index)
    for index, own in enumerate(tags):
        by_place = [untagged[at].union(*(owners[at, value] for value in own[at])) for at in own]
        yield sorted(min(by_place, key=len, default=everyone) - {index})
