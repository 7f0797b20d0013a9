"""What a schema's grammar accepts, on the edges that sampling would rarely reach."""

import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft4Validator, Draft202012Validator
from llguidance import LLMatcher, LLTokenizer

from pagewarden_service.constraints.checker import to_grammar
from pagewarden_service.constraints.compiler import Constraint

BYTES = LLTokenizer("byte")
EDGES = [0, 0.001, 0.5, 1, 1.5, 99.5, 180, 2**53, 2**53 + 1, 2**53 + 3, 10**18 + 1, 2**63 - 1]
BOUNDS = st.sampled_from(EDGES + [-edge for edge in EDGES])
NUDGES = [Decimal(f"{sign}{size}") for sign in "+-" for size in ("0", "1e-20", ".001", "1", "200")]


def accepted(schema, texts):
    grammar = to_grammar(Constraint("json_schema", (json.dumps(schema),)))
    start = LLMatcher(BYTES, grammar, log_level=0)

    def accepts(text):
        matcher = start.deep_copy()
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return list(filter(accepts, texts))


@settings(max_examples=300)
@given(
    st.sampled_from(["number", "integer"]),
    st.sampled_from(["minimum", "exclusiveMinimum"]),
    st.sampled_from(["maximum", "exclusiveMaximum"]),
    st.lists(BOUNDS, min_size=2, max_size=2).map(sorted),
)
def test_no_number_outside_its_bounds_is_accepted(kind, low, high, bounds):
    schema = {"type": kind, low: bounds[0], "allOf": [{high: bounds[1]}]}
    near = [f"{Decimal(str(bound)) + nudge:f}" for bound in bounds for nudge in NUDGES]
    middle = sum(map(int, bounds)) // 2
    found = accepted(schema, [*near, "-0", "-0.0", str(middle)])
    assert [
        text for text in found if not Draft202012Validator(schema).is_valid(json.loads(text))
    ] == []
    if bounds[0] < middle < bounds[1] and max(map(abs, bounds)) < 2**53:
        assert str(middle) in found


@pytest.mark.parametrize(
    ("schema", "expected"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, ["0.001", "0.5"]),
        ({"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1}, ["0.001", "0.5"]),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 2}, ["1"]),
        ({"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}, ["0", "1", str(2**62)]),
        ({"type": "number", "minimum": 1, "maximum": 1.7976931348623157e308}, ["1", str(2**62)]),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.1}, ["0.001"]),
    ],
)
def test_numbers_within_their_bounds_are_accepted(schema, expected):
    texts = ["0", "0.001", "0.5", "1", str(2**62)]
    draft = Draft4Validator if schema.get("exclusiveMinimum") is True else Draft202012Validator
    assert [text for text in texts if draft(schema).is_valid(json.loads(text))] == expected
    assert accepted(schema, texts) == expected


def test_an_escape_cannot_disguise_a_declared_key():
    schema = {"properties": {"a": {"type": "integer"}}, "required": ["a"]}
    honest = '{"a": 1, "b": "x\\n"}'
    assert accepted(schema, [honest, '{"a": 1, "\\u0061": "x"}']) == [honest]


def test_keywords_are_not_looked_for_in_names_and_literals():
    literal = {"exclusiveMinimum": 1, "minProperties": 5}
    schema = {"properties": {"enum": {"exclusiveMaximum": 2**60, "const": literal}}}
    text = json.dumps({"enum": literal})
    assert accepted(schema, [text]) == [text]


def test_a_schema_cannot_set_the_compilers_options():
    schema = {"const": {"a": 1}, "x-guidance": {"key_separator": "="}}
    assert accepted(schema, ['{"a"=1}', '{"a": 1}']) == ['{"a": 1}']
