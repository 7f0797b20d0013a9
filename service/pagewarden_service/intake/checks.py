"""Field-by-field checks that collect what is wrong with a request."""

import re
from array import array
from collections.abc import Iterator, Sized

from google.protobuf.message import Message

from pagewarden_service import limits
from pagewarden_service.errors import Violation, invalid_request

_REQUEST_ID = re.compile(rf"[ -~]{{1,{limits.MAX_REQUEST_ID_BYTES}}}")


def is_request_id(text: str) -> bool:
    return _REQUEST_ID.fullmatch(text) is not None


class Checks:
    """Each method returns whether its check passed. No rule quotes the caller's text."""

    def __init__(self) -> None:
        self._violations: list[Violation] = []
        self._within_limits = True

    def that(self, holds: object, path: str, rule: str) -> bool:
        if not holds:
            self._violations.append(Violation(path, rule))
        return bool(holds)

    def within(self, value: float, low: float, high: float, path: str) -> bool:
        """A NaN is within no range."""
        # Floats travel as 32 bits, which puts the caller's 0.01 just below ours.
        lowest = array("f", [low])[0] if isinstance(value, float) else low
        return self.that(lowest <= value <= high, path, f"must be from {low} to {high}")

    def at_most(self, items: Sized, most: int, path: str, unit: str) -> bool:
        rule = f"has {len(items)} {unit}, and the limit is {most}"
        self._within_limits &= len(items) <= most
        return self.that(len(items) <= most, path, rule)

    def request_id(self, text: str) -> bool:
        rule = f"must be 1 to {limits.MAX_REQUEST_ID_BYTES} printable ASCII characters"
        return self.that(is_request_id(text), "request_id", rule)

    def finish(self, request: Message) -> None:
        """Checks for unknown fields, then raises all that was found."""
        # The search copies the request and walks its lists, so their limits come first.
        if self._within_limits and _has_unknown_fields(request):
            path = _find_unknown_field(request)
            rule = "has a field that this server does not know. Upgrade it, or drop that option"
            self._violations.insert(0, Violation(path.removeprefix(".") or "request", rule))
        self.raise_found()

    def raise_found(self) -> None:
        if self._violations:
            raise invalid_request(*self._violations)


def _has_unknown_fields(message: Message) -> bool:
    # Comparing sizes stays in C. Listing unknown fields would make a Python object for each.
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    return known.ByteSize() != message.ByteSize()


def _find_unknown_field(message: Message) -> str:
    """The path to the innermost message that has one, with a dot before each name."""
    for name, part in _parts(message):
        if _has_unknown_fields(part):
            return f".{name}{_find_unknown_field(part)}"
    return ""


def _parts(message: Message) -> Iterator[tuple[str, Message]]:
    for field, value in message.ListFields():
        if isinstance(value, Message):
            yield field.name, value
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            yield from ((f"{field.name}[{index}]", item) for index, item in enumerate(value))
