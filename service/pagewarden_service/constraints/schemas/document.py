"""Reads a schema's text, and finds its parts and what their references point to."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any
from urllib.parse import unquote, urljoin

from pagewarden_service import limits

REFERENCES = ("$ref", "$dynamicRef")
_NAMED = ("properties", "patternProperties", "dependentSchemas", "dependencies")
_DEFINITIONS = ("$defs", "definitions")
_APPLIED = (
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "contains", "unevaluatedItems"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
)
_NO_ID = "file:///"  # any base that urljoin resolves against; nothing is ever fetched
_MOST_DIGITS = 400


class SchemaError(ValueError):
    """Holds the end of a sentence about the field, and the keywords that are at fault."""

    def __init__(self, message: str, *keywords: str, node: "Node | None" = None) -> None:
        super().__init__(message)
        self.keywords = keywords
        self.node = node  # None if it is not known where they stand


@dataclass(eq=False, slots=True)
class Node:
    """One schema in the document, or its negation."""

    schema: Any
    path: str
    base: str = _NO_ID
    negated: bool = False
    _opposite: "Node | None" = field(default=None, repr=False)

    @property
    def opposite(self) -> "Node":
        if self._opposite is None:
            self._opposite = Node(self.schema, self.path, self.base, not self.negated, self)
        return self._opposite

    @property
    def place(self) -> str:
        """Short, so that a message's cause survives its clipping."""
        if not self.path:
            return ""
        return f" at {self.path if len(self.path) <= 60 else '...' + self.path[-57:]}"

    def refusal(self, cause: str, *keywords: str) -> SchemaError:
        return SchemaError(f"cannot be enforced{self.place}: {cause}", *keywords, node=self)


class Document:
    def __init__(self, schema: dict[str, Any]) -> None:
        self._nodes: dict[str, Node] = {}
        self._named: dict[str, Node] = {}  # by $id, or by $id#anchor
        self._dynamic_anchors: list[str] = []
        self.referenced_names: set[str] = set()  # every step of every $ref's pointer
        self.root = self._add(schema, "", _NO_ID)
        self._named.setdefault(_NO_ID, self.root)

    @property
    def nodes(self) -> list[Node]:
        return list(self._nodes.values())

    def child(self, node: Node, *steps: str | int) -> Node:
        schema, path = node.schema, node.path
        for step in steps:
            schema = schema[step]
            path += "/" + str(step).replace("~", "~0").replace("/", "~1")
        return self._nodes.get(path) or self._add(schema, path, node.base)

    def branches(self, node: Node, keyword: str) -> list[Node]:
        """The schemas of an allOf, anyOf or oneOf, or the one of a reference."""
        if keyword in REFERENCES:
            return [self._target(node, keyword)]
        return [self.child(node, keyword, index) for index in range(len(node.schema[keyword]))]

    def _target(self, node: Node, keyword: str) -> Node:
        address, _, fragment = node.schema[keyword].partition("#")
        address, fragment = _join(node.base, address), unquote(fragment)
        if keyword == "$dynamicRef" and self._dynamic_anchors.count(fragment) > 1:
            raise node.refusal(
                "$dynamicRef has more than one $dynamicAnchor to choose from", keyword
            )
        with suppress(LookupError, TypeError, ValueError):
            if fragment and not fragment.startswith("/"):
                return self._named[f"{address}#{fragment}"]
            steps: list[str | int] = []
            value = (resource := self._named[address]).schema
            for name in _pointer(fragment):
                steps.append(int(name) if isinstance(value, list) else name)
                value = value[steps[-1]]
            return self.child(resource, *steps)
        raise node.refusal(
            f"{keyword} points to nothing inside the schema: {node.schema[keyword]}", keyword
        )

    def _add(self, schema: Any, path: str, base: str) -> Node:
        node = self._nodes[path] = Node(schema, path, base)
        if not isinstance(schema, dict):
            return node
        # Draft 4 spells it "id", and drafts before 2019 put anchors in it.
        if isinstance(name := schema.get("$id", schema.get("id")), str):
            address, _, anchor = name.partition("#")
            node.base = _join(base, address)
            self._named.setdefault(f"{node.base}#{anchor}" if anchor else node.base, node)
        for keyword, value in schema.items():
            if keyword in ("$anchor", "$dynamicAnchor"):
                self._named.setdefault(f"{node.base}#{value}", node)
                self._dynamic_anchors += [value] * (keyword == "$dynamicAnchor")
            elif keyword == "$ref" and isinstance(value, str):
                self.referenced_names.update(_pointer(unquote(value)))
            elif keyword in _NAMED + _DEFINITIONS and isinstance(value, dict):
                for step in value:
                    self.child(node, keyword, step)
            elif keyword in _APPLIED and isinstance(value, list):
                for index in range(len(value)):
                    self.child(node, keyword, index)
            elif keyword in _APPLIED:
                self.child(node, keyword)
        return node


def _pointer(fragment: str) -> list[str]:
    return [name.replace("~1", "/").replace("~0", "~") for name in fragment.split("/")[1:]]


def _join(base: str, address: str) -> str:
    return urljoin(base, address) if address else base


def parse_schema(text: str) -> dict[str, Any]:
    too_deep = SchemaError(f"is nested more than {limits.MAX_SCHEMA_DEPTH} deep")
    try:
        root = json.loads(
            text.removeprefix("\ufeff"),
            object_pairs_hook=_without_repeats,
            parse_float=_decimal,
            parse_int=lambda spelling: int(_decimal(spelling)),
            parse_constant=_decimal,
        )
    except json.JSONDecodeError as error:
        raise SchemaError(f"is not JSON at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(root, dict):
        raise SchemaError("must be a JSON object")
    depth = sum(any(isinstance(each, dict | list) for each in level) for level in _levels(root))
    if depth > limits.MAX_SCHEMA_DEPTH:
        raise too_deep
    return root


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    for key, value in pairs:
        if members[key] is not value and members[key] != value:
            raise SchemaError(f"has the key {key[:60]} twice in one object")
    return members


def _decimal(spelling: str) -> Decimal:
    if len(spelling) <= _MOST_DIGITS and math.isfinite(float(spelling)):
        with suppress(ArithmeticError):
            if abs((number := Decimal(spelling)).adjusted()) <= _MOST_DIGITS:
                return number
    raise SchemaError("is not strict JSON: a number is NaN, infinite or too long")


def _levels(value: Any) -> Iterator[list[Any]]:
    """The value, then its children, then theirs."""
    level = [value]
    while level:
        yield level
        containers = (each for each in level if isinstance(each, dict | list))
        level = [c for each in containers for c in (each.values() if type(each) is dict else each)]
