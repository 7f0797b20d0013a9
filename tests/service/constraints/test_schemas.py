"""What a schema's grammar accepts, on the edges that sampling would rarely reach."""

import itertools
import json
import random
import re

import pytest
from jsonschema import Draft202012Validator

from tests.support.schemas import accepted, random_answers, record

SCALARS = [None, True, False, 0, 1, 2, 3, -1, 1.5, "", "a", "b", "ab", "ba", "abc", 'a"\n']
VALUES = [
    *SCALARS,
    *(list(items) for n in range(4) for items in itertools.product([1, "a"], repeat=n)),
    *({key: value} for key in ("a", "b", "ab") for value in (1, 2, "a", None, [], {})),
    *({"a": a, "b": b} for a in (1, "a") for b in (1, "a")),
    {},
    [[1]],
]


def random_schema(draw, depth):
    def child():
        return random_schema(draw, depth - 1) if draw.random() < 0.9 else draw.random() < 0.5

    def children():
        return [child() for _ in range(draw.randint(1, 3))]

    counts = ["minLength", "maxLength", "minItems", "maxItems", "maxProperties"]
    makers = {
        "const": lambda: draw.choice(VALUES),
        "enum": lambda: draw.sample(VALUES, 4),
        "required": lambda: draw.sample(["a", "b"], 1),
        "pattern": lambda: draw.choice(["^a", "b", "^.$"]),
        "multipleOf": lambda: draw.choice([2, 3, 0.5]),
        "minProperties": lambda: 1,
        "dependentRequired": lambda: {"a": ["b"]},
        **dict.fromkeys(["minimum", "exclusiveMaximum", *counts], lambda: draw.randint(0, 2)),
    }
    if depth:
        makers = dict(draw.sample(list(makers.items()), 4)) | {
            "properties": lambda: {key: child() for key in draw.sample(["a", "b"], 1)},
            "patternProperties": lambda: {draw.choice(["^a", "b"]): child()},
            "dependentSchemas": lambda: {"b": child()},
            **dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], children),
            **dict.fromkeys(["not", "if", "items", "contains", "propertyNames"], child),
            **dict.fromkeys(["additionalProperties", "unevaluatedProperties"], child),
        }
    if draw.random() < 0.15:
        return {"type": draw.sample(["null", "integer", "string", "array", "object"], 2)}
    schema = {name: makers[name]() for name in draw.sample(list(makers), draw.randint(1, 3))}
    if "contains" in schema:
        schema[draw.choice(["minContains", "maxContains"])] = draw.randint(0, 2)
    return schema | ({"then": child(), "else": child()} if "if" in schema else {})


def spellings(value):
    orders = [value, dict(reversed(value.items()))] if isinstance(value, dict) else [value]
    return set(map(json.dumps, orders))


def test_the_grammar_and_jsonschema_agree_on_random_schemas():
    draw, refused = random.Random(0), 0
    for _ in range(100):
        schema = random_schema(draw, 2)
        is_valid = Draft202012Validator(schema).is_valid
        try:
            found = set(accepted(schema, set().union(*map(spellings, VALUES))))
            assert all(is_valid(json.loads(text)) for text in random_answers(schema, draw, 3)), (
                schema
            )
        except ValueError as error:
            found = set()
            if "allows no value" not in str(error):
                refused += 1
                continue
        assert [v for v in VALUES if bool(found & spellings(v)) != is_valid(v)] == [], schema
    assert refused < 30


@pytest.mark.parametrize(
    "pattern",
    [
        *("a", "^a", "a$", "^$", "^(a|b)*$", "(^|b)a", "a(b|$)", "^a?^b", "^a|b$", "(?i)^A[B]"),
        *('"', r"\\", "^.$", r"^[^a]\n", r"^[\W]+$", r"^[\w-]{2}$", "^[\\[a]", "n", "/", "a{b"),
        *("^(?=.*a)(?=.*b).{3}$", "^(?!ab)", "^(?!^[ab]*$).*$", "a(?!b)", "(?:^a)?b"),
    ],
)
def test_a_pattern_finds_what_python_finds(pattern):
    texts = ["".join(each) for n in range(4) for each in itertools.product('ab"\\\n/', repeat=n)]
    search = re.compile(pattern.replace("$", r"\Z")).search
    found = accepted({"not": {"not": {"pattern": pattern}}}, map(json.dumps, texts))
    assert list(map(json.loads, found)) == list(filter(search, texts))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"format": "date"}, ["2024-02-29", "2000-02-29"], ["2023-02-29", "1900-02-29"]),
        ({"format": "time"}, ["23:59:59Z"], ["12:00:60Z", "12:00:00"]),
        ({"format": "hostname"}, ["a-b.example"], ["xn--x", "a.", ".".join(["a" * 63] * 4)]),
        ({"format": "ipv6"}, ["::1", "::ffff:10.0.0.1"], ["1::2::3", "1:2:3:4:5:6:7"]),
        ({"format": "uri"}, ["https://a.example/b?c#d", "urn:a"], ["//a", "a: b"]),
        ({"pattern": r"^\s$"}, [" ", "\ufeff", "\t"], ["\x85"]),
        ({"pattern": r"^\p{L}\d$"}, ["é1"], ["é٣", "11"]),
        ({"pattern": "^.$"}, ["😀"], ["\r", "\u2028"]),
        ({"contentEncoding": "base64"}, ["YQ=="], ["YQ", "%"]),
        ({"const": "\0"}, ["\0"], [""]),
        ({"properties": {"a": False}, "additionalProperties": {}}, [{"b": 1}], [{"a": 1}]),
        ({"items": {"enum": [1, "a"]}, "uniqueItems": True}, [["a", 1], []], [[1, 1]]),
        ({"items": [{"const": 1}], "additionalItems": False}, [[1]], [[2], [1, 1]]),
        ({"allOf": [{"prefixItems": [{}]}], "unevaluatedItems": False}, [[1]], [[1, 1]]),
        ({"dependencies": {"a": ["b"]}}, [{"a": 1, "b": 1}], [{"a": 1}]),
        ({"propertyNames": {"enum": ["a", "b"]}, "minProperties": 2}, [{"a": 1, "b": 1}], [{}]),
        ({"$ref": "#n", "$defs": {"a": {"$anchor": "n", "const": 1}}}, [1], [2]),
        (
            {"$ref": "b#/$defs/c", "$defs": {"a": {"$id": "b", "$defs": {"c": {"const": 1}}}}},
            [1],
            [2],
        ),
        ({"$ref": "#/models/a~1b", "models": {"a/b": {"type": "null"}}}, [None], [1]),
    ],
    ids=str,
)
def test_values_at_the_edges(schema, good, bad):
    texts = [json.dumps(value, ensure_ascii=False) for value in good + bad]
    assert accepted(schema, texts) == texts[: len(good)]


PERSON = record(name={"type": "string"})


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"name": "x", "strict": True, "schema": PERSON}, "inner schema, under schema$"),
        ({"type": "json_schema", "json_schema": {"schema": PERSON}}, "under json_schema.schema$"),
        ({"type": "function", "function": {"parameters": PERSON}}, "under function.parameters$"),
        ({"name": "x", "input_schema": PERSON}, "under input_schema$"),
        ({"type": "json_object"}, "type must be one of"),
        ({"name": "string", "age": "integer"}, "name is no keyword. A field belongs under"),
        ({"type": "object", "name": {"type": "string"}}, "name is no keyword"),
        ({"name": "Ada", "age": 36}, "name is no keyword"),
        ({"type": "object", "requried": ["a"]}, "Did you mean required"),
        (record(a={"type": "string", "max_length": 3}), "at /properties/a: .* mean maxLength"),
        ({"type": "integer", "gt": 3}, "gt is no keyword"),
        ({"type": "string", "startsWith": "a"}, "startsWith is no keyword"),
        (record(a={"type": "string", "required": True}), "required must be a list"),
        (record(a="string"), "a schema is an object"),
        ({"type": "array", "maxLength": 3}, "maxLength has no effect on type array"),
        ({"exclusiveMinimum": True}, "there is no minimum"),
        ('{"maximum": 1, "maximum": 9}', "maximum twice"),
        ({"then": {"const": 1}}, "then has no effect without if"),
        ({"prefixItems": [{}], "additionalItems": False}, "under items"),
        ({"$defs": {"person": PERSON}}, "only defines schemas"),
        ({"contentSchema": {}}, "contentSchema is not supported"),
        ({"not": {"format": "date"}}, "negate format"),
        ({"anyOf": [{}], "unevaluatedProperties": False}, "unevaluatedProperties cannot go"),
        ({"pattern": r"(a)\1"}, r"the pattern has \\1"),
        ({"multipleOf": 0.123456789}, "multipleOf 0.123456789 has too many digits"),
        (record(a={"type": "string", "enum": [1]}), r"no value .* at /properties/a \(type, enum\)"),
        (record(a={"$ref": "#"}), "allows no value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_would_mean_less_than_it_seems_to_is_refused(schema, message):
    with pytest.raises(ValueError, match=message):
        accepted(schema, [])


def test_notes_and_extensions_are_allowed():
    notes = {"title": "N", "examples": [{"max": 1}], "nullable": False, "unit": "cm", "order": 2}
    schema = {"type": "integer", "x-maximum": 0, "x-guidance": {"lenient": True}, **notes}
    assert accepted(record(schema=schema), ['{"schema": 1}', '{"schema": ""}']) == ['{"schema": 1}']


def test_an_escape_cannot_disguise_a_declared_key():
    schema = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
    honest = '{"a": 1, "b": "x\\n"}'
    assert accepted(schema, [honest, '{"a": 1, "\\u0061": "x"}', '{"a": 1, "a": "x"}']) == [honest]


def test_keywords_are_not_looked_for_in_names_and_literals():
    literal = {"exclusiveMinimum": 1, "minProperties": 5}
    schema = {"properties": {"enum": {"exclusiveMaximum": 2**60, "const": literal}}}
    text = json.dumps({"enum": literal})
    assert accepted(schema, [text]) == [text]


def test_all_of_400_optional_properties_can_be_written_between_required_ones():
    names = [f"k{index}" for index in range(800)]
    schema = {"properties": dict.fromkeys(names, True), "required": names[::2]}
    texts = [json.dumps(dict.fromkeys(some, 1)) for some in (names, names[::2])]
    assert accepted(schema, texts) == texts
