"""Refuses a schema whose keywords are malformed, or seem to ask for what would not be enforced."""

import difflib
import re
from collections.abc import Callable, Collection
from decimal import Decimal
from typing import Any, NamedTuple

from pagewarden_service.constraints.schemas.document import Node, SchemaError

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")


class _Form(NamedTuple):
    description: str
    fits: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return type(value) in (int, Decimal)


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, str) for each in value)


def _is_types(value: Any) -> bool:
    return all(each in TYPES for each in (value if isinstance(value, list) else [value]))


_VALUE = _Form("a value", lambda _: True)
_TEXT = _Form("a string", lambda value: isinstance(value, str))
_FLAG = _Form("true or false", lambda value: isinstance(value, bool))
_NUMBER = _Form("a number", _is_number)
_EXCLUSIVE = _Form("a number", lambda value: _is_number(value) or isinstance(value, bool))
_COUNT = _Form("a whole number, 0 or more", lambda v: _is_number(v) and 0 <= v == int(v))
_LIST = _Form("a list", lambda value: isinstance(value, list))
_OBJECT = _Form("an object", lambda value: isinstance(value, dict))
_SCHEMA = _Form("a schema", lambda value: isinstance(value, dict | bool))

_ENFORCED = {
    "type": _Form(f"one of {', '.join(TYPES)}, or a list of them", _is_types),
    "const": _VALUE,
    "multipleOf": _Form("a number above 0", lambda value: _is_number(value) and value > 0),
    "items": _Form("a schema", lambda value: isinstance(value, dict | bool | list)),
    "uniqueItems": _FLAG,
    "required": _Form("a list of names, beside properties", _is_names),
    "dependentRequired": _Form(
        "an object of lists of names",
        lambda value: isinstance(value, dict) and all(map(_is_names, value.values())),
    ),
    **dict.fromkeys(["$ref", "$dynamicRef", "pattern", "format"], _TEXT),
    **dict.fromkeys(["enum", "allOf", "anyOf", "oneOf", "prefixItems"], _LIST),
    **dict.fromkeys(["minimum", "maximum"], _NUMBER),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], _EXCLUSIVE),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], _COUNT),
    **dict.fromkeys(["minContains", "maxContains", "minProperties", "maxProperties"], _COUNT),
    **dict.fromkeys(["properties", "patternProperties"], _OBJECT),
    **dict.fromkeys(["dependentSchemas", "dependencies"], _OBJECT),
    **dict.fromkeys(["not", "if", "then", "else", "contains", "propertyNames"], _SCHEMA),
    **dict.fromkeys(["additionalItems", "additionalProperties"], _SCHEMA),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], _SCHEMA),
}
_UNENFORCED = {"$recursiveRef", "contentSchema", "divisibleBy", "disallow", "extends"}
_ANNOTATIONS = {
    *("$schema", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$vocabulary"),
    *("$defs", "definitions", "$comment", "title", "description", "default", "examples"),
    *("deprecated", "readOnly", "writeOnly", "contentEncoding", "contentMediaType"),
    # OpenAPI's, and those of editors and of other servers.
    *("discriminator", "nullable", "example", "externalDocs", "xml", "components", "strict"),
    *("enumNames", "enumDescriptions", "markdownEnumDescriptions", "markdownDescription"),
    *("defaultSnippets", "errorMessage", "patternErrorMessage", "propertyOrdering"),
}
_WRAPPERS = (
    *("schema", "json_schema", "parameters", "input_schema", "inputSchema"),
    *("function", "response_format", "format"),
)
# Words by which other validators, and people, name a rule.
_RULE_WORDS = {
    *("min", "max", "minimum", "maximum", "gt", "ge", "gte", "lt", "le", "lte", "range", "step"),
    *("length", "len", "size", "count", "limit", "precision", "digits", "places", "multiple"),
    *("regex", "regexp", "pattern", "match", "matches", "starts", "ends", "prefix", "suffix"),
    *("enum", "choices", "options", "values", "allow", "allowed", "equals", "only", "must"),
    *("unique", "required", "mandatory", "empty", "positive", "negative", "sorted", "exclusive"),
    *("items", "elements", "fields", "keys", "properties", "props", "schema", "ref", "type"),
}
_ONLY_FOR = {
    **dict.fromkeys(["minLength", "maxLength", "pattern"], ("string",)),
    **dict.fromkeys(["minimum", "maximum", "multipleOf"], ("number", "integer")),
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], ("number", "integer")),
    **dict.fromkeys(["items", "prefixItems", "minItems", "maxItems"], ("array",)),
    **dict.fromkeys(["properties", "minProperties", "maxProperties"], ("object",)),
}
_ONLY_WITH = {"then": "if", "else": "if", "minContains": "contains", "maxContains": "contains"}


def types_of(schema: dict[str, Any]) -> Collection[str]:
    named = schema.get("type", TYPES)
    return [named] if isinstance(named, str) else list(named)


def check_keywords(node: Node, referenced_names: Collection[str]) -> None:
    if not isinstance(schema := node.schema, dict):
        raise node.refusal("a schema is an object, true or false")
    if not node.path:
        _refuse_wrapping(schema, referenced_names)
    for keyword, value in schema.items():
        if form := _ENFORCED.get(keyword):
            if not form.fits(value):
                raise node.refusal(f"{keyword} must be {form.description}", keyword)
        elif keyword in _UNENFORCED:
            raise node.refusal(f"{keyword} is not supported", keyword)
        elif not (keyword in _ANNOTATIONS or keyword.lower().startswith("x-")):
            _check_unknown(node, keyword, holds_definitions=keyword in referenced_names)
    _refuse_misplaced(node)


def drop_unusable_keywords(schema: dict[str, Any], referenced_names: Collection[str]) -> None:
    """Those that are unknown or malformed. What stands for a schema and is none allows anything."""

    def as_schema(value: Any) -> Any:
        return value if _SCHEMA.fits(value) else True

    for keyword, value in list(schema.items()):
        form = _ENFORCED.get(keyword)
        if not (
            form.fits(value) if form else keyword in _ANNOTATIONS or keyword in referenced_names
        ):
            del schema[keyword]
        elif keyword in ("properties", "patternProperties", "dependentSchemas"):
            schema[keyword] = {name: as_schema(each) for name, each in value.items()}
        elif form and isinstance(value, list) and keyword.endswith(("Of", "Items", "items")):
            schema[keyword] = list(map(as_schema, value))


def _refuse_wrapping(schema: dict[str, Any], referenced_names: Collection[str]) -> None:
    path, inner = [], schema
    while keys := [key for key in _WRAPPERS if isinstance(inner.get(key), dict)]:
        path.append(keys[0])
        inner = inner[keys[0]]
    if path and path[0] not in referenced_names:
        raise SchemaError(f"wraps a schema. Send only the inner schema, under {'.'.join(path)}")


def _check_unknown(node: Node, keyword: str, *, holds_definitions: bool) -> None:
    """The standard takes any unknown keyword for a note. Only one that looks like a note is."""
    if holds_definitions and isinstance(node.schema[keyword], dict | list):
        return
    known = {each.lower(): each for each in _ENFORCED}
    if close := difflib.get_close_matches(keyword[:60].lower(), known, n=1, cutoff=0.75):
        advice = f"Did you mean {known[close[0]]}?"
    elif _looks_like_a_schema(node.schema[keyword]):
        advice = "A field belongs under properties."
    elif _RULE_WORDS & {word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", keyword)}:
        advice = "It would not be enforced."
    elif not node.schema.keys() & _ENFORCED.keys():
        advice = "Nothing beside it limits the value."
    else:
        return
    raise node.refusal(
        f"{keyword[:60]} is no keyword. {advice} Begin a note's name with x-", keyword
    )


def _looks_like_a_schema(value: Any) -> bool:
    if isinstance(value, dict):
        return value.get("type") in TYPES or any(
            key in ("properties", "enum", "$ref")
            or (isinstance(c, dict) and _looks_like_a_schema(c))
            for key, c in value.items()
        )
    if isinstance(value, list):
        return any(isinstance(each, dict) and _looks_like_a_schema(each) for each in value)
    return value in TYPES


def _refuse_misplaced(node: Node) -> None:
    schema = node.schema
    # Generators copy a nullable field's keywords into its null branch too.
    if types := [each for each in types_of(schema) if each != "null"]:
        for keyword in schema:
            if (meant := _ONLY_FOR.get(keyword)) and not any(each in types for each in meant):
                raise node.refusal(
                    f"{keyword} has no effect on type {types[0]}, only {meant[0]}", keyword
                )
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if schema.get(flag) is True and bound not in schema:
            raise node.refusal(f"{flag} is true, and there is no {bound}", flag)
    for keyword, partner in _ONLY_WITH.items():
        if keyword in schema and partner not in schema:
            raise node.refusal(f"{keyword} has no effect without {partner}", keyword)
    if "prefixItems" in schema and (
        "additionalItems" in schema or type(schema.get("items")) is list
    ):
        raise node.refusal(
            "prefixItems leaves the other items to one schema, under items", "prefixItems"
        )
    defines = schema.get("$defs") or schema.get("definitions")
    if defines and not node.path and not schema.keys() & _ENFORCED.keys():
        raise node.refusal("it only defines schemas. Name the one for the answer with $ref")
