"""Reads a caller's JSON Schema, and closes the gaps where llguidance would allow invalid JSON."""

import json
import math
from collections.abc import Iterator
from typing import Any

from pagewarden_service import limits

Schema = dict[str, Any]

# llguidance holds each number as a double, and builds ranges from 64-bit integers.
_LARGEST_EXACT = 2**53
_LARGEST_BOUND = 2**63 - 1
_SMALLEST_STEP = 1e-15
_MOST_OPTIONAL = 400  # each takes four of the 2,000 items that its parser holds at one place

_LITERALS = ("const", "enum")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_OPTIONS = {
    # Given free whitespace, a model can spend its whole budget on it.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Without \u, a key has one spelling, so a declared property cannot pass as an additional one.
    "json_allowed_escapes": 'nrbtf\\"',
}


def enforceable_schema(text: str) -> str:
    """A schema that allows nothing which the caller's forbids.

    Raises ValueError with the end of a sentence about the field.
    """
    root = _parse(text)
    for schema in _subschemas(root):
        _check_literals(schema)
        _check_property_count(schema)
        _tighten_bound(schema, "minimum", "exclusiveMinimum", inward=1)
        _tighten_bound(schema, "maximum", "exclusiveMaximum", inward=-1)
    return json.dumps(root | {"x-guidance": _OPTIONS})


def _parse(text: str) -> Schema:
    too_deep = ValueError(f"is nested more than {limits.MAX_SCHEMA_DEPTH} deep")
    try:
        root = json.loads(text.removeprefix("\ufeff"), parse_float=_finite, parse_constant=_finite)
    except json.JSONDecodeError as error:
        raise ValueError(f"is not JSON at line {error.lineno}, column {error.colno}") from None
    except ValueError:
        raise ValueError("is not strict JSON: a number is NaN, infinite or too long") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(root, dict):
        raise ValueError("must be a JSON object")
    depth = sum(any(isinstance(each, dict | list) for each in level) for level in _levels(root))
    if depth > limits.MAX_SCHEMA_DEPTH:
        raise too_deep
    return root


def _finite(spelling: str) -> float:
    if not math.isfinite(number := float(spelling)):
        raise ValueError(spelling)
    return number


def _levels(value: Any) -> Iterator[list[Any]]:
    """The value, then its children, then theirs."""
    level = [value]
    while level:
        yield level
        containers = (each for each in level if isinstance(each, dict | list))
        level = [c for each in containers for c in (each.values() if type(each) is dict else each)]


def _subschemas(value: Any) -> Iterator[Schema]:
    """Every object that could be a schema, since a $ref may point under any keyword."""
    if isinstance(value, list):
        for each in value:
            yield from _subschemas(each)
    elif isinstance(value, dict):
        yield value
        for keyword, child in value.items():
            if keyword in _SCHEMAS_BY_NAME and isinstance(child, dict):
                yield from _subschemas(list(child.values()))
            elif keyword not in _LITERALS:
                yield from _subschemas(child)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _check_literals(schema: Schema) -> None:
    for keyword in _LITERALS:
        values = (each for level in _levels(schema.get(keyword)) for each in level)
        if any(_is_number(each) and abs(each) > _LARGEST_EXACT for each in values):
            raise ValueError(f"cannot be enforced: {keyword} holds a number beyond 2^53")


def _check_property_count(schema: Schema) -> None:
    declared, required = (
        len(each) if isinstance(each := schema.get(keyword), dict | list) else 0
        for keyword in ("properties", "required")
    )
    if declared - required > _MOST_OPTIONAL:
        raise ValueError(f"has an object with more than {_MOST_OPTIONAL} optional properties")

    # A grammar cannot keep the keys that a model makes up from repeating.
    least = schema.get("minProperties")
    closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if isinstance(least, int | float) and least > required + 1 and not closed:
        raise ValueError("cannot be enforced: minProperties counts on keys that it does not name")


def _tighten_bound(schema: Schema, inclusive: str, exclusive: str, inward: int) -> None:
    """Leaves one inclusive bound that a double holds.

    llguidance lets some exclusive bounds themselves through, and rounds large ones either way.
    """
    bounds = []
    for keyword in (inclusive, exclusive):
        if not _is_number(bound := schema.get(keyword, False)):
            continue
        if bound * inward > _LARGEST_BOUND:
            raise ValueError(f"cannot be enforced: {keyword} is beyond 2^63")
        bound = max(-_LARGEST_BOUND, min(bound, _LARGEST_BOUND))
        # In draft 4, the exclusive keyword is a flag on the other.
        if keyword == exclusive or schema.get(exclusive) is True or abs(bound) > _LARGEST_EXACT:
            bound += inward * max(2 * math.ulp(bound), _SMALLEST_STEP)
        bounds.append(bound)
    if bounds:
        schema.pop(exclusive, None)
        schema[inclusive] = max(bounds) if inward > 0 else min(bounds)
