"""Ten varied JSON Schemas, by what each describes."""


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
