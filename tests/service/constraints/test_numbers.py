"""Every plain decimal within a schema's bounds can be written, and none outside them."""

import json
from decimal import Decimal, localcontext
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from tests.support.schemas import accepted

EDGES = [0, 1, 0.1, 1e-7, 5e-324, 1e23, 2**53, 2**53 + 1, 2**63 - 1, 10**40, 1.7976931348623157e308]
BOUNDS = st.one_of(
    st.sampled_from(EDGES + [-edge for edge in EDGES]),
    st.integers(-1200, 1200),
    st.builds(lambda n, places: n / 10**places, st.integers(-9999, 9999), st.integers(0, 5)),
    st.floats(allow_nan=False, allow_infinity=False),
)
RANGES = st.builds(
    lambda kind, low, high, bounds: (
        {"type": kind}
        | {keyword: bound for keyword, bound in zip((low, high), bounds, strict=True) if keyword}
    ),
    st.sampled_from(["number", "integer"]),
    st.sampled_from(["minimum", "exclusiveMinimum", None]),
    st.sampled_from(["maximum", "exclusiveMaximum", None]),
    st.lists(BOUNDS, min_size=2, max_size=2).map(sorted),
)
NUDGES = [
    Decimal(sign + size) for sign in "+-" for size in ("0", "1e-20", ".001", ".1", "1", "200")
]


def decimals_near(centres, nudges, kind):
    with localcontext(prec=2000):
        texts = {f"{Decimal(str(centre)) + nudge:f}" for centre in centres for nudge in nudges}
    texts |= {text[:-cut].rstrip(".") for text in texts for cut in (1, 2, 3)} - {"", "-"}
    texts |= {text + ("00" if "." in text else ".0") for text in texts}
    # An integer has no point, and a zero has a sign only in a range that goes below it.
    texts = {text for text in texts if kind == "number" or "." not in text}
    return sorted(text for text in texts if Decimal(text) or not text.startswith("-"))


def valid(schema, texts, parse_float):
    validator = Draft202012Validator(json.loads(json.dumps(schema), parse_float=parse_float))
    return {text for text in texts if validator.is_valid(json.loads(text, parse_float=parse_float))}


def written(schema, texts):
    try:
        return set(accepted(schema, texts))
    except ValueError as error:
        if "allows no value" not in str(error):
            raise
        return set()


@settings(max_examples=150)
@given(RANGES, st.lists(BOUNDS, max_size=2))
def test_the_grammar_and_jsonschema_agree_on_a_range(schema, others):
    bounds = [value for keyword, value in schema.items() if keyword != "type"]
    texts = decimals_near([0, *bounds, *others], NUDGES, schema["type"])
    assert written(schema, texts) == valid(schema, texts, float) & valid(schema, texts, Fraction)


@settings(max_examples=50)
@given(
    st.sampled_from(["number", "integer"]),
    st.sampled_from([1, 2, 3, 7, 10, 15, 60, 1024, 86400, 0.5, 0.25, 0.01, 0.07, 1.5, 1e-8]),
    st.lists(st.integers(-(10**6), 10**6), min_size=2, max_size=2).map(sorted),
    st.sets(st.sampled_from(["minimum", "exclusiveMaximum"])),
)
def test_the_grammar_and_jsonschema_agree_on_multiples(kind, step, factors, sides):
    unit = Decimal(str(step))
    edges = [float(unit * factor) for factor in factors]
    bounds = dict(zip(["minimum", "exclusiveMaximum"], edges, strict=True))
    schema = {"type": kind, "multipleOf": step} | {side: bounds[side] for side in sorted(sides)}
    texts = decimals_near([0, *edges], [unit * n / 2 for n in range(-6, 7)] + [1], kind)
    assert written(schema, texts) == valid(schema, texts, Fraction)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minimum": 0, "exclusiveMaximum": 1}, ["0", "0.9", "0.90"], ["1", "1.0", "-0", "1e-1"]),
        ({"minimum": 0, "exclusiveMinimum": True}, ["0.001"], ["0", "0.0", "0." + "0" * 400 + "1"]),
        ({"exclusiveMaximum": 1}, ["0." + "9" * 16], ["0." + "9" * 17]),
        ({"enum": [2**53 + 1, 2.5]}, [str(2**53 + 1), "2.5"], [str(2**53), "2"]),
        ({"type": "integer", "format": "uint8"}, ["0", "255"], ["-1", "256"]),
        ({"type": "integer", "multipleOf": 1009, "minimum": 5}, ["1009", "3027"], ["0", "1010"]),
        ({"not": {"type": "integer"}}, ["1.5", "null"], ["1", "1.0", "1." + "0" * 20 + "1"]),
        ({"type": "number"}, ["-1.5e-7", "2E+30"], ["1e999", "01", "1."]),
    ],
    ids=str,
)
def test_numbers_at_the_edges(schema, good, bad):
    assert accepted(schema, good + bad) == good
