"""How a body is read: strictly, with null as unset, and with each fault's field named.

Only types are checked here. Ranges and sizes are for the server to judge.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from pagewarden_gateway import errors, limits

_T = TypeVar("_T")
_Fields = TypeVar("_Fields", bound="Fields")

Items: TypeAlias = Annotated[list[_T], Field(max_length=limits.MAX_LIST_ITEMS, fail_fast=True)]
TokenIds: TypeAlias = Annotated[list[int], Field(fail_fast=True)]
JsonObject: TypeAlias = dict[str, Any]

TOKEN_IDS: TypeAdapter[list[int]] = TypeAdapter(TokenIds, config={"strict": True})

_RULES = {
    "missing": "is required",
    "model_type": "must be an object",
    "dict_type": "must be an object",
    "list_type": "must be an array",
}


class Fields(BaseModel):
    """A JSON object. A field that is neither declared nor `harmless` is refused."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False, protected_namespaces=())
    harmless: ClassVar[frozenset[str]] = frozenset()  # they change no answer
    _known: ClassVar[frozenset[str]]

    @classmethod
    def __pydantic_init_subclass__(cls, **kwargs: Any) -> None:
        cls._known = cls.harmless | {each.alias or name for name, each in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _only_what_is_set(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        if not cls._known.issuperset(given):
            raise fault("is not supported", next(n for n in given if n not in cls._known))
        return given


def fault(rule: str, field: str = "") -> PydanticCustomError:
    """For a validator to raise, about its value or about a field of it."""
    return PydanticCustomError("fault", "{rule}", {"rule": rule, "field": field})


def few_entries(value: Any) -> Any:
    if isinstance(value, dict) and len(value) > limits.MAX_LIST_ITEMS:
        raise fault(f"must have at most {limits.MAX_LIST_ITEMS} entries")
    return value


def by_type(kinds: Mapping[str, type[Fields]], default: str = "") -> Callable[[Any], Fields]:
    """Picks the class by "type". Pydantic's own unions put their members' names in a path."""

    def validate(value: Any) -> Fields:
        if not isinstance(value, dict):
            raise fault("must be an object")
        kind = value.get("type") or default
        if not isinstance(kind, str) or kind not in kinds:
            given = f", not {kind[:64]}" if kind and isinstance(kind, str) else ""
            raise fault(f"must be {' or '.join(kinds)}{given}", "type")
        return kinds[kind].model_validate(value)

    return validate


def parse(kind: type[_Fields], data: bytes) -> _Fields:
    try:
        return kind.model_validate(from_json(data, allow_inf_nan=False))
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    except ValueError as error:
        raise errors.invalid(None, f"is not JSON: {error}") from None
    steps = [*first["loc"], first.get("ctx", {}).get("field", "")]
    path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in steps if s != "")
    message = first["msg"].replace("Input should", "must").replace("List should", "must")
    message = message.replace(" after validation", "")
    raise errors.invalid(path[1:] or None, _RULES.get(first["type"], message))
