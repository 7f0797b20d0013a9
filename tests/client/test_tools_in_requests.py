"""What the client makes of functions, models and messages."""

import json
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from pagewarden._request import generate_request

CHAT = [{"role": "user", "content": "Hi"}]


class Book(BaseModel):
    """Books a table."""

    guests: int = Field(ge=1)


def find(schema: Annotated[str, Field(description="Its name")], *, by: Literal["a", "b"] = "a"):
    """Finds it.

    Quickly.
    """


def test_a_typed_function_and_a_model_are_strict_tools():
    function, model = generate_request(None, {"chat": CHAT, "tools": [find, Book]}).chat.tools
    assert (function.name, function.description) == ("find", "Finds it.\n\nQuickly.")
    assert json.loads(function.parameters) == {
        "type": "object",
        "properties": {
            "schema": {"type": "string", "description": "Its name"},
            "by": {"type": "string", "enum": ["a", "b"], "default": "a"},
        },
        "required": ["schema"],
        "additionalProperties": False,
    }
    assert (model.name, model.description, model.strict) == ("Book", "Books a table.", True)
    assert json.loads(model.parameters)["properties"] == {
        "guests": {"type": "integer", "minimum": 1}
    }


@pytest.mark.parametrize(
    ("prompt", "options", "complaint"),
    [
        (None, {"chat": CHAT, "tools": [lambda x: x]}, "x must be a keyword with a type"),
        (None, {"chat": CHAT, "tools": {"name": "f"}}, "a list of tools"),
        (None, {"chat": CHAT, "tools": ["f"]}, "typed functions"),
        ("Hi", {"tools": [find]}, "tools needs chat"),
    ],
)
def test_mistakes(prompt, options, complaint):
    with pytest.raises(TypeError, match=complaint):
        generate_request(prompt, options)
