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
        return self.that(len(items) <= most, path, rule)

    def request_id(self, text: str) -> bool:
        rule = f"must be 1 to {limits.MAX_REQUEST_ID_BYTES} printable ASCII characters"
        return self.that(is_request_id(text), "request_id", rule)

    def finish(self, request: Message) -> None:
        """Raises what was found. Last come unknown fields, which take a walk over the message."""
        if not self._violations:
            rule = (
                "has a field that this server does not know. Upgrade it, or leave that option out"
            )
            for path in _paths_with_unknown_fields(request, ""):
                self.that(False, path or "request", rule)
                break
        self.raise_found()

    def raise_found(self) -> None:
        if self._violations:
            raise invalid_request(*self._violations)


def _paths_with_unknown_fields(message: Message, path: str) -> Iterator[str]:
    """Innermost first."""
    # Comparing sizes stays in C. Listing unknown fields would make a Python object for each.
    known = type(message)()
    known.CopyFrom(message)
    known.DiscardUnknownFields()
    if known.ByteSize() == message.ByteSize():
        return
    for field, value in message.ListFields():
        inner = f"{path}.{field.name}" if path else field.name
        if isinstance(value, Message):
            yield from _paths_with_unknown_fields(value, inner)
        elif field.message_type and not field.message_type.GetOptions().map_entry:
            for index, item in enumerate(value):
                yield from _paths_with_unknown_fields(item, f"{inner}[{index}]")
    yield path
