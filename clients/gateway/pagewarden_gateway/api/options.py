"""The fields that every route takes, and what they ask of the server."""

import re
import secrets
from collections.abc import Container
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter

from pagewarden_gateway import errors
from pagewarden_gateway.api.fields import (
    TOKEN_IDS,
    Fields,
    Items,
    JsonObject,
    TokenIds,
    fault,
    few_entries,
)
from pagewarden_gateway.api.messages import Message
from pagewarden_gateway.field_names import FieldNames

Keywords: TypeAlias = dict[str, Any]  # of the client's `generate`

_SAME_NAME = (
    *("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("repetition_penalty", "stop", "stop_token_ids", "min_tokens", "ignore_eos"),
    *("priority", "max_queue_time", "cache_salt", "rolling", "adapter"),
)
_TRUNCATIONS = {"disabled": None, "auto": "drop_oldest_turns"}
_MESSAGES: TypeAdapter[list[Message]] = TypeAdapter(Items[Message])


def _negative(value: Any) -> Keywords:
    if isinstance(value, str):
        return {"negative_prompt": value} if value else {}
    if not isinstance(value, list):
        raise fault("must be a string, an array of token ids or an array of messages")
    if value and isinstance(value[0], dict):
        return {"negative_chat": [each.for_server() for each in _MESSAGES.validate_python(value)]}
    return {"negative_ids": TOKEN_IDS.validate_python(value)}


def _by_token_id(biases: Any) -> Any:
    if not isinstance(biases, dict):
        return biases
    if not all(re.fullmatch("[0-9]{1,10}", key) for key in few_entries(biases)):
        raise fault("must have token ids as its keys")
    return {int(key): bias for key, bias in biases.items()}


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation"})
    include_usage: bool = False


class _Rolling(Fields):
    window: int | None = None
    keep_tokens: int | None = None


def _rolling(value: Any) -> bool | Keywords:
    if not isinstance(value, bool | dict):
        raise fault("must be true, false or an object")
    return value if isinstance(value, bool) else dict(_Rolling.model_validate(value))


class Options(Fields):
    harmless = frozenset(
        {"user", "safety_identifier", "metadata", "store", "service_tier"}
        | {"prompt_cache_retention", "prompt_cache_options"}
    )

    model: str = ""  # an adapter's name selects it, and any other the base model
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float] | None, BeforeValidator(_by_token_id)] = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Annotated[Items[str] | None, BeforeValidator(_as_list)] = None
    prompt_cache_key: object = None  # only a hint, so one that is not text is ignored

    # Other servers' additions.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop_token_ids: TokenIds | None = None
    cache_prompt: bool = True
    cfg_scale: float | None = None
    negative_prompt: Annotated[Keywords, PlainValidator(_negative)] = {}

    # Our own.
    truncation: Literal[
        "disabled", "auto", "keep_end", "drop_oldest_turns", "drop_oldest_turns_in_steps"
    ] = "disabled"
    rolling: Annotated[bool | Keywords, PlainValidator(_rolling)] = False
    priority: int | None = None
    max_queue_time: float | None = None
    cache_salt: str | None = None
    adapter: str | None = None  # unlike model, it refuses a name that is not known
    json_schema: JsonObject | None = None
    regex: str | None = None
    grammar: str | None = None
    choice: Items[str] | None = None

    def select_adapter(self, adapters: Container[str], names: FieldNames) -> None:
        if self.model in adapters:
            if self.adapter not in (None, self.model):
                raise errors.invalid("adapter", "cannot differ from the adapter that model names")
            self.adapter, names["adapter"] = self.model, "model"

    def keywords(self, names: FieldNames, schema: JsonObject | None = None) -> Keywords:
        """`schema` is that of the route's own field, which `names` has as "constraint"."""
        keywords = {name: getattr(self, name) for name in _SAME_NAME}
        keywords["truncation"] = _TRUNCATIONS.get(self.truncation, self.truncation)
        keywords["top_k"] = 0 if self.top_k == -1 else self.top_k  # vLLM's way to say "off"
        if self.seed is not None:
            keywords["seed"] = self.seed % 2**64  # OpenAI's is signed
        if self.prompt_cache_key and isinstance(self.prompt_cache_key, str):
            keywords["affinity"] = self.prompt_cache_key
        if not self.cache_prompt:  # then no replica is better than another
            keywords |= {"cache_salt": secrets.token_hex(16), "affinity": ""}
        if self.cfg_scale not in (None, 1):  # front ends always send 1, which would only cost pages
            if not self.negative_prompt:
                raise errors.invalid("negative_prompt", "is required with cfg_scale")
            keywords |= {"guidance_scale": self.cfg_scale, **self.negative_prompt}
        return keywords | self._constraint(names, schema)

    def _constraint(self, names: FieldNames, schema: JsonObject | None) -> Keywords:
        kinds = ("json_schema", "regex", "grammar", "choice")
        given = {kind: getattr(self, kind) for kind in kinds if getattr(self, kind) is not None}
        rivals = [*([] if schema is None else [names["constraint"]]), *given]
        if len(rivals) > 1:
            raise errors.invalid(rivals[1], f"cannot be used with {rivals[0]}")
        if rivals:
            names["constraint"] = names["constraint.json_schema"] = rivals[0]
        return given if schema is None else {"json_schema": schema}
