"""Turns a call's arguments into its request message."""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol, TypedDict, cast

import grpc
from google.protobuf.duration_pb2 import Duration

from pagewarden._tools import ChatMessage, Tool, json_text, message_fields, tool_fields
from pagewarden.errors import InvalidRequestError
from pagewarden.v1.inference_pb2 import (
    CancelRequest,
    DetokenizeRequest,
    GenerateRequest,
    ListRequestsRequest,
    ScoreRequest,
    TokenIds,
    TokenizeRequest,
)


class SchemaModel(Protocol):
    """A Pydantic model, known by its method so that the client does not need Pydantic."""

    @classmethod
    def model_json_schema(cls) -> dict[str, Any]: ...


class ChatOptions(TypedDict, total=False):
    """The keywords that go with `chat`. None leaves a field unset."""

    tools: Sequence[Tool] | None
    tool_choice: Literal["auto", "none", "required"] | None
    tool_name: str | None
    max_tool_calls: int | None
    thinking: bool | None
    template_variables: str | Mapping[str, Any] | None
    continue_last: bool | None


class Rolling(TypedDict, total=False):
    """The window that an answer goes on past. `rolling=True` takes both defaults."""

    window: int | None
    keep_tokens: int | None


class ScoreOptions(ChatOptions, total=False):
    """The keywords of `score`. None leaves a field unset."""

    chat: Sequence[ChatMessage] | None
    prompt_ids: Sequence[int] | None
    adapter: str | None
    max_queue_time: float | None  # seconds
    cache_salt: str | None
    affinity: str | None
    priority: int | None


class GenerateOptions(ChatOptions, total=False):
    """The keywords of `generate`, `complete` and `quote`. None leaves a field unset."""

    chat: Sequence[ChatMessage] | None
    prompt_ids: Sequence[int] | None
    request_id: str | None
    adapter: str | None
    max_tokens: int | None
    n: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    seed: int | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    min_tokens: int | None
    guidance_scale: float | None
    negative_prompt: str | None
    negative_chat: Sequence[ChatMessage] | None
    negative_ids: Sequence[int] | None
    logprobs: int | None
    max_queue_time: float | None  # seconds
    cache_salt: str | None
    affinity: str | None
    json_schema: str | Mapping[str, Any] | type[SchemaModel] | None
    regex: str | None
    grammar: str | None
    choice: Sequence[str] | None
    truncation: Literal["keep_end", "drop_oldest_turns", "drop_oldest_turns_in_steps"] | None
    rolling: bool | Rolling | None
    prompt_logprobs: bool | None
    priority: int | None
    split_reasoning: bool | None
    max_reasoning_tokens: int | None


_KEYWORDS = GenerateOptions.__optional_keys__
_CHAT_KEYWORDS = ChatOptions.__optional_keys__
_INPUTS = ("prompt", "chat", "prompt_ids")
_NEGATIVES = ("negative_prompt", "negative_chat", "negative_ids")
_CONSTRAINTS = ("json_schema", "regex", "grammar", "choice")

# Any other keyword names a field of the request itself.
_FIELD_PATHS = {
    "chat": "chat.messages",
    **{keyword: f"chat.{keyword}" for keyword in _CHAT_KEYWORDS},
    "prompt_ids": "prompt_ids.ids",
    "temperature": "sampling.temperature",
    "top_p": "sampling.top_p",
    "top_k": "sampling.top_k",
    "min_p": "sampling.min_p",
    "repetition_penalty": "sampling.repetition_penalty",
    "presence_penalty": "sampling.presence_penalty",
    "frequency_penalty": "sampling.frequency_penalty",
    "seed": "sampling.seed",
    "logit_bias": "sampling.logit_bias",
    "guidance_scale": "guidance.scale",
    "negative_prompt": "guidance.negative_prompt",
    "negative_chat": "guidance.negative_chat.messages",
    "negative_ids": "guidance.negative_ids.ids",
    "json_schema": "constraint.json_schema",
    "regex": "constraint.regex",
    "grammar": "constraint.grammar",
    "choice": "constraint.choice.options",
}


def generate_request(prompt: str | None, options: GenerateOptions) -> GenerateRequest:
    """Checks only what the wire cannot carry. Ranges and limits are for the server to judge."""
    if unknown := options.keys() - _KEYWORDS:
        advice = ". Pass messages as chat=[...]" if min(unknown) == "messages" else ""
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}{advice}")
    given = {
        name: value for name, value in {"prompt": prompt, **options}.items() if value is not None
    }
    if isinstance(prompt, list | tuple) and prompt and not isinstance(prompt[0], str):
        what, keyword = (
            ("messages", "chat") if isinstance(prompt[0], Mapping) else ("ids", "prompt_ids")
        )
        raise TypeError(f"prompt is text. Pass {what} as {keyword}=[...]")
    # Protobuf would quietly keep only the last member of a oneof.
    if len(given.keys() & _INPUTS) != 1:
        raise TypeError(f"give exactly one of {', '.join(_INPUTS)}")
    if "chat" not in given and (misplaced := given.keys() & _CHAT_KEYWORDS):
        raise TypeError(f"{min(misplaced)} needs chat=[...]")
    for rivals in (_NEGATIVES, _CONSTRAINTS):
        if len(given.keys() & rivals) > 1:
            raise TypeError(f"give at most one of {', '.join(rivals)}")

    _check_affinity(given.pop("affinity", ""))  # a header, not a field

    request = GenerateRequest(request_id=uuid.uuid4().hex)
    for keyword, value in given.items():
        path = _FIELD_PATHS.get(keyword, keyword)
        try:
            fields = _field_value(keyword, value)
            for name in reversed(path.split(".")):
                fields = {name: fields}
            request.MergeFrom(GenerateRequest(**fields))
        except TypeError as error:
            raise TypeError(f"{keyword} has the wrong type: {error}") from None
        except UnicodeError:
            raise _unencodable(path, "is not valid Unicode") from None
        except (ValueError, OverflowError) as error:
            raise _unencodable(path, f"cannot be encoded ({error})") from None
    return request


def score_request(
    prompt: str | None, continuations: Sequence[str | Sequence[int]], options: ScoreOptions
) -> ScoreRequest:
    if unknown := options.keys() - ScoreOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if isinstance(continuations, str):
        raise TypeError("continuations has the wrong type: expected a list of texts or of id lists")
    shared = generate_request(prompt, cast("GenerateOptions", options))
    shared.ClearField("request_id")
    request = ScoreRequest(**{field.name: value for field, value in shared.ListFields()})
    try:
        for each in continuations:
            if isinstance(each, str):
                request.continuations.add(text=each)
            else:
                request.continuations.add(ids=TokenIds(ids=each))
    except TypeError as error:
        raise TypeError(f"continuations has the wrong type: {error}") from None
    except UnicodeError:
        raise _unencodable("continuations", "is not valid Unicode") from None
    except (ValueError, OverflowError) as error:
        raise _unencodable("continuations", f"cannot be encoded ({error})") from None
    return request


def cancel_request(request_id: str, tenant: str | None) -> CancelRequest:
    try:
        return CancelRequest(request_id=request_id, tenant=listing_request(tenant).tenant)
    except UnicodeError:
        raise _unencodable("request_id", "is not valid Unicode") from None


def listing_request(tenant: str | None) -> ListRequestsRequest:
    try:
        return ListRequestsRequest(tenant=tenant or "")
    except UnicodeError:
        raise _unencodable("tenant", "is not valid Unicode") from None


def tokenize_request(
    prompt: str | None, chat: Sequence[ChatMessage] | None, options: ChatOptions
) -> TokenizeRequest:
    if (prompt is None) == (chat is None):
        raise TypeError("give exactly one of prompt, chat")
    if unknown := options.keys() - _CHAT_KEYWORDS:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    request = generate_request(prompt, cast("GenerateOptions", {"chat": chat, **options}))
    if chat is None:
        return TokenizeRequest(prompt=request.prompt)
    return TokenizeRequest(chat=request.chat)


def detokenize_request(token_ids: Sequence[int], *, spell: bool = False) -> DetokenizeRequest:
    try:
        return DetokenizeRequest(token_ids=token_ids, spell=spell)
    except TypeError as error:
        raise TypeError(f"token_ids has the wrong type: {error}") from None
    except (ValueError, OverflowError) as error:
        raise _unencodable("token_ids", f"cannot be encoded ({error})") from None


def _check_affinity(affinity: object) -> None:
    if not isinstance(affinity, str):
        raise TypeError("affinity has the wrong type: expected text")
    try:
        affinity.encode()
    except UnicodeError:
        raise _unencodable("affinity", "is not valid Unicode") from None


def _unencodable(path: str, description: str) -> InvalidRequestError:
    """The error that the server would give for a value, if it could be sent."""
    return InvalidRequestError(
        f"{path} {description}.",
        code=grpc.StatusCode.INVALID_ARGUMENT,
        reason="INVALID_REQUEST",
        violations={path: description},
    )


def _schema_of(model: type[SchemaModel]) -> dict[str, Any]:
    if not hasattr(model, "__pydantic_core_schema__"):
        return model.model_json_schema()
    from pagewarden._pydantic import writable_schema  # only such a model proves Pydantic is there

    return writable_schema(model)


def _field_value(keyword: str, value: Any) -> Any:
    match keyword:
        case "stop" if isinstance(value, str):
            return [value]
        case "chat" | "negative_chat":
            messages = list(value)
            if isinstance(value, str) or not all(isinstance(each, Mapping) for each in messages):
                raise TypeError('expected a list of {"role": ..., "content": ...} mappings')
            return list(map(message_fields, messages))
        case "tools":
            if isinstance(value, str | Mapping):
                raise TypeError("expected a list of tools")
            return list(map(tool_fields, value))
        case "tool_choice" if isinstance(value, str):
            name = "UNSPECIFIED" if value == "auto" else value.upper()
            return "TOOL_CHOICE_" + name.removeprefix("TOOL_CHOICE_")
        case "template_variables":
            return json_text(value)
        case "json_schema" if not isinstance(value, str):
            schema = _schema_of(value) if hasattr(value, "model_json_schema") else value
            return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
        case "choice" if isinstance(value, str):
            raise TypeError("expected a list of strings")
        case "truncation" if isinstance(value, str):
            return "TRUNCATION_" + value.upper().removeprefix("TRUNCATION_")
        case "rolling" if isinstance(value, bool):
            return {} if value else None
        case "rolling" if (
            not isinstance(value, Mapping) or value.keys() - Rolling.__optional_keys__
        ):
            raise TypeError('expected True, or {"window": ..., "keep_tokens": ...}')
        case "logit_bias" | "rolling":
            return dict(value)
        case "max_queue_time":
            duration = Duration()
            duration.FromNanoseconds(round(value * 1e9))
            return duration
    return value
