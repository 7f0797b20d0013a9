"""Typed access to the fields of a checkpoint's JSON files, or of its GGUF metadata."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pagewarden_engine.errors import StartupError

Value = TypeVar("Value")

_LONGEST_QUOTE = 100  # characters
_LARGEST_INTEGER = 2**31 - 1


def quote(value: object) -> str:
    """Renders a value from a checkpoint for an error message: short, printable, on one line."""
    text = json.dumps(value, default=str)
    return text if len(text) <= _LONGEST_QUOTE else text[:_LONGEST_QUOTE] + "..."


@dataclass(frozen=True, slots=True)
class Fields:
    """A JSON object. A field that is absent or null reads as None."""

    path: Path
    values: Mapping[str, Any]
    prefix: str = ""  # where the object is in its file

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def over(self, defaults: Mapping[str, Any]) -> "Fields":
        """Fills in the fields that are absent. One that is null stays so."""
        return Fields(self.path, {**defaults, **self.values}, self.prefix)

    def without(self, name: str) -> "Fields":
        return Fields(self.path, {k: v for k, v in self.values.items() if k != name}, self.prefix)

    def under(self, prefix: str) -> "Fields":
        """The fields whose names begin so, by the rest of their names."""
        values = {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}
        return Fields(self.path, values, self.prefix + prefix)

    def refusal(self, name: str, problem: str) -> StartupError:
        value = self.get(name)
        found = "missing" if value is None else quote(value)
        return StartupError(f"{self.path}: {self.prefix}{name} is {found}, but {problem}.")

    def required(self, name: str, value: Value | None) -> Value:
        if value is None:
            raise self.refusal(name, "the model needs it")
        return value

    def integer(self, name: str, lowest: int = 1, highest: int = _LARGEST_INTEGER) -> int | None:
        value = self.get(name)
        if value is None or (type(value) is int and lowest <= value <= highest):
            return value
        raise self.refusal(name, f"must be a whole number from {lowest} to {highest}")

    def size(self, name: str, highest: int = _LARGEST_INTEGER) -> int:
        return self.required(name, self.integer(name, highest=highest))

    def number(self, name: str, lowest: float, highest: float) -> float | None:
        value = self.get(name)
        if value is None:
            return None
        if type(value) in (int, float) and lowest <= value <= highest:
            return float(value)
        raise self.refusal(name, f"must be a number from {lowest:g} to {highest:g}")

    def positive(self, name: str) -> float | None:
        value = self.get(name)
        if value is None:
            return None
        if type(value) in (int, float) and 0 < value <= sys.float_info.max:
            return float(value)
        raise self.refusal(name, "must be a number above 0")

    def flag(self, name: str) -> bool | None:
        value = self.get(name)
        if value is None or isinstance(value, bool):
            return value
        raise self.refusal(name, "must be true or false")

    def text(self, name: str) -> str | None:
        value = self.get(name)
        if value is None or isinstance(value, str):
            return value
        raise self.refusal(name, "must be a string")

    def token_ids(self, name: str) -> frozenset[int]:
        value = self.get(name)
        if value is None:
            return frozenset()
        ids = value if isinstance(value, list) else [value]
        if all(type(token) is int and 0 <= token <= _LARGEST_INTEGER for token in ids):
            return frozenset(ids)
        raise self.refusal(name, "must be a token id or a list of them")

    def section(self, name: str) -> "Fields":
        value = self.get(name)
        if value is None or isinstance(value, dict):
            return Fields(self.path, value or {}, f"{self.prefix}{name}.")
        raise self.refusal(name, "must be an object")
