"""unevaluatedProperties and unevaluatedItems, where what is evaluated is always the same."""

from collections.abc import Iterator

from pagewarden_service.constraints.schemas.assertions import constraint, pattern_of, tuple_keywords
from pagewarden_service.constraints.schemas.document import REFERENCES, Document, Node, SchemaError
from pagewarden_service.constraints.schemas.keywords import check_keywords
from pagewarden_service.constraints.schemas.shapes import (
    Arrays,
    KeyRule,
    Objects,
    Shape,
    or_another_type,
)

_PROPERTIES, _ITEMS = "unevaluatedProperties", "unevaluatedItems"
_CONDITIONAL = ("anyOf", "oneOf", "if", "dependentSchemas", "dependencies", "contains")


def unevaluated_terms(document: Document, node: Node) -> Iterator[list[Shape]]:
    for rest in constraint(document, node, _PROPERTIES):
        parts = list(_always_applied(document, node, _PROPERTIES))
        taken = any("additionalProperties" in part.schema for part in parts)
        if not taken and not any(_PROPERTIES in part.schema for part in parts[1:]):
            names = frozenset(name for part in parts for name in part.schema.get("properties", ()))
            patterns = tuple(
                pattern_of(part, source)
                for part in parts
                for source in part.schema.get("patternProperties", ())
            )
            yield or_another_type(
                Objects(rules=(KeyRule(_PROPERTIES, rest, None, names, patterns),))
            )
    for rest in constraint(document, node, _ITEMS):
        schemas = [part.schema for part in _always_applied(document, node, _ITEMS)]
        taken = any(tuple_keywords(schema)[1] in schema for schema in schemas)
        if not taken and not any(_ITEMS in schema for schema in schemas[1:]):
            length = max(len(schema.get(tuple_keywords(schema)[0], ())) for schema in schemas)
            yield or_another_type(Arrays(prefix=((),) * length, rest=(rest,)))


def _always_applied(document: Document, node: Node, asker: str) -> Iterator[Node]:
    """The schema, and those that its allOf and $ref apply to the same value."""
    if isinstance(node.schema, bool):
        return
    check_keywords(node, document.referenced_names)
    yield node
    for keyword in node.schema:
        if keyword in _CONDITIONAL:
            raise SchemaError(str(node.refusal(f"{asker} cannot go with {keyword}")), asker)
        if keyword == "allOf" or keyword in REFERENCES:
            for branch in document.branches(node, keyword):
                yield from _always_applied(document, branch, asker)
