"""The JSON Schema of a Pydantic model, with the rules that Pydantic checks but leaves out of it."""

import inspect
import re
from typing import Annotated, Any, get_type_hints

from pydantic import Field, create_model
from pydantic.json_schema import GenerateJsonSchema

Schema = dict[str, Any]

_LIMITS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
}
_INTEGER = r"-?(0|[1-9]\d*)"
_DECIMAL = rf"{_INTEGER}(\.\d+)?"
_KEY_PATTERNS = {"integer": _INTEGER, "number": _DECIMAL, "boolean": "true|false"}
_HOST = r"([a-z0-9]+(-[a-z0-9]+)*\.)*[a-z][a-z0-9]*(-[a-z0-9]+)*"
_PORT = r"(:([1-9]\d{0,3}|[1-5]\d{4}))?"
_PATH = r"(/([\w.~!$&'()*+,;=:@/?#-]|%[0-9A-F]{2})*)?"
# email-validator wants a domain that could be reached from anywhere.
_RESERVED_DOMAINS = "arpa|invalid|local|localhost|onion|test"
_EMAIL = rf"^(?!.*\.({_RESERVED_DOMAINS})$)[^@]{{1,64}}@([a-z0-9]+(-[a-z0-9]+)*\.)+[a-z]{{2,}}$"


def writable_schema(model: Any, generator: type[GenerateJsonSchema] | None = None) -> Schema:
    # A model may override the method with one that takes nothing, and then has the last word.
    own = not inspect.signature(model.model_json_schema).parameters
    options = {} if own else {"schema_generator": generator or _Generator}
    schema: Schema = model.model_json_schema(**options)
    return schema


def parameters_of(tool: Any) -> Schema:
    """Of a model or a typed function, without what the tool's name and description already say."""
    model = tool if inspect.isclass(tool) else _model_of(tool)
    schema = writable_schema(model, _ToolGenerator)
    return {key: value for key, value in schema.items() if key not in ("title", "description")}


def _model_of(function: Any) -> Any:
    hints, fields = get_type_hints(function, include_extras=True), dict[str, Any]()
    for index, (name, each) in enumerate(inspect.signature(function).parameters.items()):
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) or name not in hints:
            raise TypeError(f"{function.__name__}'s parameter {name} must be a keyword with a type")
        # By an alias, since a model keeps some names, such as `json` and `schema`, for itself.
        default = ... if each.default is each.empty else each.default
        fields[f"field_{index}"] = (Annotated[hints[name], Field(alias=name)], default)
    return create_model(function.__name__, **fields)


class _Generator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> Schema:
        found = super().generate_inner(schema)
        # Pydantic passes a limit on under its own name if a union or a validator stands between.
        for name in _LIMITS.keys() & found.keys():
            if isinstance(found[name], int | float):
                found[_LIMITS[name]] = found.pop(name)
        if found.get("format") == "email":
            found.setdefault("pattern", _EMAIL)
        return found

    def model_schema(self, schema: Any) -> Schema:
        return _closed(super().model_schema(schema))

    def dataclass_schema(self, schema: Any) -> Schema:
        return _closed(super().dataclass_schema(schema))

    def typed_dict_schema(self, schema: Any) -> Schema:
        return _closed(super().typed_dict_schema(schema))

    def tagged_union_schema(self, schema: Any) -> Schema:
        found = super().tagged_union_schema(schema)
        found["anyOf"] = found.pop("oneOf")  # the tag decides, even where branches overlap
        return found

    def set_schema(self, schema: Any) -> Schema:
        return _with_repeats(super().set_schema(schema))

    def frozenset_schema(self, schema: Any) -> Schema:
        return _with_repeats(super().frozenset_schema(schema))

    def dict_schema(self, schema: Any) -> Schema:
        found = super().dict_schema(schema)
        if "patternProperties" in found:
            found["additionalProperties"] = False
        keys = self.generate_inner(schema["keys_schema"]) if "keys_schema" in schema else {}
        members = schema.get("keys_schema", {}).get("members", ())
        values = [member.value for member in members] or keys.get("enum", ())
        if values and all(type(value) is int for value in values):
            found["propertyNames"] = {"enum": list(map(str, values))}
        elif keys.keys() == {"type"} and keys["type"] in _KEY_PATTERNS:
            found["propertyNames"] = {"pattern": f"^({_KEY_PATTERNS[keys['type']]})$"}
        elif keys.get("type") == "integer":
            found["propertyNames"] = {"pattern": _bounded_key(schema["keys_schema"])}
        elif "anyOf" in keys:
            found["propertyNames"] = keys
        return found

    def decimal_schema(self, schema: Any) -> Schema:
        """Only a number can be held to limits. Without any, a string keeps every digit."""
        limits = {_LIMITS[name]: float(schema[name]) for name in _LIMITS if name in schema}
        digits, places = schema.get("max_digits"), schema.get("decimal_places")
        if digits is not None:
            splits = range(digits + 1) if places is None else [places]
            limits_by_split = [_fixed_point(digits - each, each) for each in splits]
            return {"type": "number", **limits, "anyOf": limits_by_split}
        if places is not None:
            return {"type": "number", **limits, "allOf": [{"multipleOf": float(f"1e-{places}")}]}
        if limits:
            return {"type": "number", **limits}
        return {"type": ["number", "string"], "pattern": f"^{_DECIMAL}$"}

    def complex_schema(self, schema: Any) -> Schema:
        return {"type": "string", "pattern": rf"^{_DECIMAL}([+-]\d+(\.\d+)?j)?$"}

    def str_schema(self, schema: Any) -> Schema:
        found = super().str_schema(schema)
        if schema.get("strip_whitespace", self._config.str_strip_whitespace) and len(found) > 1:
            found["allOf"] = [{"pattern": r"^(?![\s\x85])([\s\S]*[^\s\x85])?$"}]
        return found

    def bytes_schema(self, schema: Any) -> Schema:
        found = super().bytes_schema(schema)
        if "max_length" in schema:  # it counts bytes, and maxLength counts characters
            found["pattern"] = r"^[\x00-\x7F]*$"
        return found

    def datetime_schema(self, schema: Any) -> Schema:
        naive = schema.get("tz_constraint") == "naive"
        return super().datetime_schema(schema) | ({"format": "date-time-local"} if naive else {})

    def url_schema(self, schema: Any) -> Schema:
        schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ["https", "http"]))
        place = "/" if schemes == "file" else _HOST + _PORT
        return super().url_schema(schema) | {"pattern": f"^({schemes})://{place}{_PATH}$"}

    def multi_host_url_schema(self, schema: Any) -> Schema:
        return self.url_schema(schema)


class _ToolGenerator(_Generator):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # the model reads this schema, and a title only repeats the key


def _closed(schema: Schema) -> Schema:
    """Pydantic would drop other keys, so writing them only spends the budget."""
    if "properties" in schema:
        schema.setdefault("additionalProperties", False)
        # A constant may be the tag by which a union picks its branch, even if it has a default.
        for name, field in schema["properties"].items():
            if "const" in field and name not in schema.get("required", ()):
                schema["required"] = [*schema.get("required", ()), name]
    return schema


def _with_repeats(schema: Schema) -> Schema:
    """Pydantic drops a set's repeated items, which matters only if it needs several."""
    if schema.get("minItems", 0) < 2:
        del schema["uniqueItems"]
    return schema


def _fixed_point(whole_digits: int, places: int) -> Schema:
    end = 10**whole_digits
    schema = {
        "multipleOf": float(f"1e-{places}"),
        "exclusiveMinimum": -end,
        "exclusiveMaximum": end,
    }
    return schema if whole_digits else schema | {"not": {"const": 0}}  # zero has a whole digit


def _bounded_key(schema: Any) -> str:
    limits = {name: schema[name] for name in _LIMITS if name in schema}
    if limits in ({"ge": 0}, {"gt": 0}, {"ge": 1}):
        return r"^(0|[1-9]\d*)$" if limits == {"ge": 0} else r"^[1-9]\d*$"
    raise ValueError("a dict's integer keys can be limited only to 0 or more, or to 1 or more")
