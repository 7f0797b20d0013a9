"""Whatever can be written for a Pydantic model validates in it."""

import dataclasses
import datetime
import enum
import ipaddress
import json
import random
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field

from pagewarden._request import generate_request
from tests.support.schemas import accepted, random_answers


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Leaf(BaseModel):
    kind: Literal["leaf"] = "leaf"
    size: int = 0


class Branch(BaseModel):
    kind: Literal["branch"] = "branch"
    child: "Tree"


Tree = Annotated[Leaf | Branch, Field(discriminator="kind")]


@dataclasses.dataclass
class Point:
    x: int


# Each has a value that must stay writable. Pydantic's own schema says enough for these.
DESCRIBED = [
    (Tree, {"kind": "branch", "child": {"kind": "leaf"}}),
    (dict[Colour, int], {"green": 1, "red": 2}),
    (dict[uuid.UUID, bool], {str(uuid.NAMESPACE_DNS): True}),
    (pydantic.UUID4, "8c5f3b0e-2d1a-4c7b-9e6f-0a1b2c3d4e5f"),
    (Path, "/tmp/a b"),
    (bytes, "é"),
    (pydantic.Base64Bytes, "YQ=="),
    (pydantic.SecretStr, "a"),
    (Fraction, "1/3"),
    (datetime.date, "2024-02-29"),
    (datetime.datetime, "2024-02-29T12:00:00Z"),
    (datetime.time, "12:00:00Z"),
    (datetime.timedelta, "P1DT2H"),
    (pydantic.IPvAnyAddress, "::1"),
    (pydantic.IPvAnyInterface, "10.0.0.1/8"),
    (ipaddress.IPv4Network, "10.128.0.0/9"),
    (ipaddress.IPv6Network, "2001:db8::/32"),
    (tuple[int, str], [1, "a"]),
    (Annotated[float, Field(gt=0, lt=1)], 0.9),
    (pydantic.FiniteFloat, 1e-7),
]
COMPLETED_BY_THE_CLIENT = [
    (Decimal, "-1.50"),
    (Annotated[Decimal, Field(gt=0, max_digits=5, decimal_places=2)], 999.99),
    (Annotated[Decimal, Field(max_digits=3)], 0.125),
    (Annotated[Decimal, Field(decimal_places=1)], 12.5),
    (complex, "1+2j"),
    (set[int], [1, 2]),
    (Annotated[set[Colour], Field(min_length=2)], ["green", "red"]),
    (dict[int, bool], {"-1": True}),
    (dict[pydantic.PositiveInt, bool], {"1": True}),
    (dict[Level, bool], {"2": True}),
    (dict[Annotated[str, Field(pattern="^a")], int], {"ab": 1}),
    (Annotated[bytes, Field(max_length=2)], "ab"),
    (Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=2)], "a b"),
    (Annotated[int | float, Field(gt=1)], 2),
    (pydantic.NaiveDatetime, "2024-02-29T12:00:00"),
    (pydantic.HttpUrl, "https://a.example:8080/b?c=d"),
    (pydantic.AnyUrl, "https://a.example"),
    (pydantic.PostgresDsn, "postgres://host/db"),
]


def sent(model):
    return generate_request("Hi", {"json_schema": model}).constraint.json_schema


def assert_answers_validate(model, schema, example):
    text = json.dumps({"value": example}, ensure_ascii=False)
    assert accepted(schema, [text]) == [text]
    answers = random_answers(schema, random.Random(0), 25)
    assert len(answers) > 5
    for answer in answers:
        model.model_validate_json(answer)


@pytest.mark.parametrize(("kind", "example"), DESCRIBED + COMPLETED_BY_THE_CLIENT, ids=str)
def test_an_answer_validates_in_its_model(kind, example):
    model = pydantic.create_model("Model", value=kind)
    assert_answers_validate(model, sent(model), example)


@pytest.mark.parametrize(("kind", "example"), DESCRIBED[:6], ids=str)
def test_pydantics_own_schema_serves_other_clients(kind, example):
    model = pydantic.create_model("Model", value=kind)
    assert_answers_validate(model, model.model_json_schema(), example)


def test_objects_are_closed_unless_they_ask_to_be_open():
    class Open(BaseModel, extra="allow"):
        pass

    model = pydantic.create_model("Model", point=Point, open=Open, free=dict[str, Any])
    good = {"point": {"x": 1}, "open": {"y": 1}, "free": {"y": 1}}
    texts = list(map(json.dumps, [good, good | {"y": 1}, good | {"point": {"x": 1, "y": 1}}]))
    assert accepted(sent(model), texts) == texts[:1]


def test_a_schema_that_the_caller_wrote_is_sent_as_it_is():
    schema = {"properties": {"a": {}}}

    class Own(BaseModel):
        @classmethod
        def model_json_schema(cls):
            return schema

    assert json.loads(sent(schema)) == json.loads(sent(Own)) == schema
