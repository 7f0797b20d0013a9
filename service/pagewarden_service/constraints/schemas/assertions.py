"""Reads the keywords that speak of one type, and literal values, into shapes."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from pagewarden_service.constraints.schemas import patterns
from pagewarden_service.constraints.schemas.document import Document, Node
from pagewarden_service.constraints.schemas.formats import FORMATS
from pagewarden_service.constraints.schemas.keywords import types_of
from pagewarden_service.constraints.schemas.shapes import (
    AllOf,
    Arrays,
    Bound,
    Contains,
    KeyRule,
    Numbers,
    Objects,
    Shape,
    Strings,
    Words,
)
from pagewarden_service.constraints.schemas.terminals import LibraryError, Terminal

_ONE = Fraction(1)


def typed_shapes(document: Document, node: Node) -> list[Shape]:
    types, found = types_of(node.schema), list[Shape | None]()
    if words := ("null",) * ("null" in types) + ("true", "false") * ("boolean" in types):
        found.append(Words(words))
    if "number" in types or "integer" in types:
        found.append(_numbers(node.schema, integer="number" not in types))
    if "string" in types:
        found.append(_strings(node))
    if "array" in types:
        found.append(_arrays(document, node))
    if "object" in types:
        found.append(_objects(document, node))
    return [shape for shape in found if shape]


def literal_shapes(values: list[Any], node: Node) -> list[Shape]:
    def exactly(value: Any) -> AllOf:
        return (Node({"const": value}, node.path),)

    texts = tuple(dict.fromkeys(value for value in values if isinstance(value, str)))
    shapes: list[Shape] = [Strings(values=texts)] if texts else []
    for value in values:
        if value is None or isinstance(value, bool):
            shapes.append(Words(("null" if value is None else str(value).lower(),)))
        elif isinstance(value, int | Decimal):
            low, high, whole = _bound(value, 1), _bound(value, -1), isinstance(value, int)
            shapes.append(Numbers(low, high, _ONE if whole else None, integer=whole))
        elif isinstance(value, list):
            shapes.append(Arrays(len(value), len(value), tuple(map(exactly, value))))
        elif isinstance(value, dict):
            members = {name: exactly(each) for name, each in value.items()}
            shapes.append(Objects(0, len(value), members, tuple(value)))
    return shapes


def constraint(document: Document, node: Node, *steps: str | int) -> AllOf:
    """The schema under these steps, unless it is absent or says nothing."""
    if steps[0] not in node.schema:
        return ()
    child = document.child(node, *steps)
    return () if child.schema is True or child.schema == {} else (child,)


def tuple_keywords(schema: dict[str, Any]) -> tuple[str, str]:
    """The keywords for the first items and for the rest, which draft 2020-12 renamed."""
    old = isinstance(schema.get("items"), list)
    return ("items", "additionalItems") if old else ("prefixItems", "items")


def pattern_of(node: Node, pattern: str) -> Terminal:
    keyword = "pattern" if node.schema.get("pattern") == pattern else "patternProperties"
    try:
        return patterns.search(pattern)
    except patterns.UnsupportedPatternError as error:
        raise node.refusal(f"the pattern {error}", keyword) from None
    except LibraryError as error:
        cause = re.search(r"^error: (.*)", str(error), re.MULTILINE)
        raise node.refusal(
            f"the pattern fails: {cause[1] if cause else 'too complex'}", keyword
        ) from None


def _counts(schema: dict[str, Any], of: str, default: int = 0) -> tuple[int, int | None]:
    most = schema.get(f"max{of}")
    return int(schema.get(f"min{of}", default)), None if most is None else int(most)


def _bound(number: int | Decimal, sign: int, *, exclusive: bool = False) -> Bound:
    as_read = number if isinstance(number, int) else float(number)
    return Bound(sign * Fraction(number), exclusive, sign * Fraction(as_read))


def _numbers(schema: dict[str, Any], *, integer: bool) -> Numbers | None:
    def side(inclusive: str, exclusive: str, sign: int) -> Bound | None:
        flag, bounds = schema.get(exclusive, False), []  # in draft 4 it is a flag on the other
        if inclusive in schema:
            bounds.append(_bound(schema[inclusive], sign, exclusive=flag is True))
        if not isinstance(flag, bool):
            bounds.append(_bound(flag, sign, exclusive=True))
        return max(bounds, default=None)

    low, high = side("minimum", "exclusiveMinimum", 1), side("maximum", "exclusiveMaximum", -1)
    step = Fraction(schema["multipleOf"]) if "multipleOf" in schema else None
    kind = Numbers(step=_ONE if integer else None, integer=integer)
    if integer and (sized := re.fullmatch("(u?)int(8|16|32|64)", schema.get("format", ""))):
        count = 2 ** int(sized[2])
        first = 0 if sized[1] else -count // 2
        kind = Numbers(_bound(first, 1), _bound(first + count - 1, -1), _ONE, integer=True)
    return kind.meet(Numbers(low, high, step))


def _strings(node: Node) -> Strings | None:
    schema = node.schema
    found = (pattern_of(node, schema["pattern"]),) if "pattern" in schema else ()
    formats = (schema["format"],) if "format" in schema else ()
    obstacle = None
    if formats and formats[0] not in FORMATS:
        obstacle = node.refusal(
            f"the format {formats[0][:60]} is not supported. Use a pattern", "format"
        )
    if schema.get("contentEncoding") in ("base64", "base64url"):
        formats += (schema["contentEncoding"],)
    return Strings().meet(Strings(*_counts(schema, "Length"), found, formats, obstacle=obstacle))


def _arrays(document: Document, node: Node) -> Arrays | None:
    schema = node.schema
    first, rest = tuple_keywords(schema)
    prefix = tuple(constraint(document, node, first, i) for i in range(len(schema.get(first, ()))))
    contains: tuple[Contains, ...] = ()
    if "contains" in schema:
        contains = (Contains(document.child(node, "contains"), *_counts(schema, "Contains", 1)),)
    unique = node if schema.get("uniqueItems") else None
    return Arrays().meet(
        Arrays(
            *_counts(schema, "Items"), prefix, constraint(document, node, rest), contains, unique
        )
    )


def _objects(document: Document, node: Node) -> Objects | None:
    schema = node.schema
    properties = {
        name: constraint(document, node, "properties", name)
        for name in schema.get("properties", ())
    }
    found = {source: pattern_of(node, source) for source in schema.get("patternProperties", ())}
    rules = [
        KeyRule("patternProperties", each, pattern)
        for source, pattern in found.items()
        for each in constraint(document, node, "patternProperties", source)
    ]
    rules += [
        KeyRule("additionalProperties", each, None, frozenset(properties), tuple(found.values()))
        for each in constraint(document, node, "additionalProperties")
    ]
    required, names = tuple(schema.get("required", ())), constraint(document, node, "propertyNames")
    listed = "properties" in schema and "additionalProperties" not in schema
    return Objects().meet(
        Objects(*_counts(schema, "Properties"), properties, required, tuple(rules), names, listed)
    )
