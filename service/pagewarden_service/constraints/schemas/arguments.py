"""Writes the grammar of a tool's arguments: all of their schema, or all that can be enforced."""

from typing import Any

from pagewarden_service.constraints.schemas.document import Document, SchemaError, parse_schema
from pagewarden_service.constraints.schemas.formats import FORMATS
from pagewarden_service.constraints.schemas.keywords import drop_unusable_keywords, types_of
from pagewarden_service.constraints.schemas.notations import NOTATIONS
from pagewarden_service.constraints.schemas.terminals import LibraryError


def arguments_grammar(
    text: str, name: str, notation: str, *, strict: bool
) -> tuple[str, dict[str | None, str]]:
    """Lark for the rule of this name, and the notation's json_starts. Raises SchemaError."""
    schema = parse_schema(text)
    if not strict:
        _tidy(schema)
    while True:
        document = Document(schema)
        writer = NOTATIONS[notation](document, name)
        try:
            return writer.lark(writer.arguments()), writer.json_starts()
        except (SchemaError, LibraryError, RecursionError) as error:
            if strict or not schema:
                raise
            if not _give_up_keywords(document, error):
                schema = {}


def _tidy(schema: dict[str, Any]) -> None:
    """Drops the commonest faults in one pass, where each would else cost another attempt."""
    document = Document(schema)
    for node in document.nodes:
        if isinstance(each := node.schema, dict):
            drop_unusable_keywords(each, document.referenced_names)
            if each.get("format") not in FORMATS and "integer" not in types_of(each):
                each.pop("format", None)


def _give_up_keywords(document: Document, error: Exception) -> bool:
    """Removes the first of those at fault, and returns whether there was one."""
    keywords: tuple[str, ...] = ("pattern",) if isinstance(error, LibraryError) else ()
    nodes = document.nodes
    if isinstance(error, SchemaError):
        keywords, nodes = error.keywords, [error.node] if error.node else nodes
    schemas = [node.schema for node in nodes if isinstance(node.schema, dict)]
    for keyword in keywords:
        if holders := [schema for schema in schemas if keyword in schema]:
            for schema in holders:
                value = schema.pop(keyword, None)
                if keyword == "oneOf":
                    schema.setdefault("anyOf", value)  # its branches still hold
                elif keyword == "patternProperties":  # or its keys would be taken for others
                    schema.pop("additionalProperties", None)
            return True
    return False
