"""Ten varied JSON Schemas by what each describes, and ways to see what a grammar allows."""

import json

from llguidance import LLMatcher, LLTokenizer

from pagewarden_service.constraints.checker import to_grammar
from pagewarden_service.constraints.compiler import Constraint

_BYTES = LLTokenizer("byte")


def _matcher(schema):
    text = schema if isinstance(schema, str) else json.dumps(schema)
    matcher = LLMatcher(_BYTES, to_grammar(Constraint("json_schema", (text,))), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepted(schema, texts):
    """Those of the texts that can be written. Raises ValueError if the schema is refused."""
    start = _matcher(schema)

    def accepts(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return list(filter(accepts, texts))


def random_answers(schema, random, count):
    """What a model that draws bytes by chance would write, where it ends within 400 of them."""
    start, answers = _matcher(schema), []
    for _ in range(count):
        matcher, text = start.deep_copy(), bytearray()
        while len(text) < 400:
            bias = matcher.compute_logit_bias()
            assert not matcher.is_error(), (text, matcher.get_error())
            allowed = [byte for byte in range(255) if bias[byte]]
            if matcher.is_accepting() and (not allowed or random.random() < 0.3):
                answers.append(text.decode())
                break
            marks = [byte for byte in allowed if byte in b'"]},.@:/']
            text.append(random.choice(marks if marks and random.random() < 0.3 else allowed))
            matcher.consume_token(text[-1])
    return answers


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def short(**keywords):
    return {"type": "string", "maxLength": 12, **keywords}


def few(items, most=3):
    return {"type": "array", "items": items, "minItems": 1, "maxItems": most}


SCHEMAS = {
    "person": record(
        name=short(minLength=2), age={"type": "integer", "minimum": 0, "maximum": 120}
    ),
    "sentiment": {"enum": ["positive", "negative", "neutral", None, 3]},
    "list of tags": few(short()),
    "coordinate": {
        "type": "array",
        "prefixItems": [{"type": "number", "minimum": -90, "exclusiveMaximum": 90}] * 2,
        "items": False,
        "minItems": 2,
    },
    "product code": record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{4}$"}),
    "event": record(day={"type": "string", "format": "date"}, public={"type": "boolean"}),
    "shape": {
        "oneOf": [
            record(kind={"const": "circle"}, radius={"type": "integer", "multipleOf": 5}),
            record(kind={"const": "label"}, text={"type": ["string", "null"], "maxLength": 8}),
        ]
    },
    "linked list": {
        "$defs": {
            "node": record(
                value={"type": "boolean"},
                next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]},
            )
        },
        "$ref": "#/$defs/node",
    },
    "order": record(items=few(record(größe={"enum": ["小", "大"]}), 2)),
    "setting": {
        "allOf": [
            {"type": "object", "properties": {"level": {"type": "integer", "minimum": 1}}},
            record(level={"maximum": 9}),
        ]
    },
}
