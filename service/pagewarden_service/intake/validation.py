"""Checks a request, as far as that is possible without tokenizing it."""

import secrets
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_engine.api import Rolling, SamplingOptions
from pagewarden_service import limits
from pagewarden_service.constraints.compiler import Constraint
from pagewarden_service.errors import clip
from pagewarden_service.intake.chat_checks import validate_chat
from pagewarden_service.intake.checks import Checks
from pagewarden_service.intake.constraint_checks import validate_constraint
from pagewarden_service.intake.replies import ReplyOptions, validate_reply
from pagewarden_service.intake.rolling_checks import validate_rolling
from pagewarden_service.intake.served_model import ServedModel
from pagewarden_service.text.conversation import Conversation

_INT32_MAX = 2**31 - 1
# As bytes of text: the objects of a message, call or tool and its pass through the template, and a
# dict's entry.
_MESSAGE_BYTES, _ENTRY_BYTES = 128, 100
_SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "top_k": (0, _INT32_MAX),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
}


@dataclass(frozen=True, slots=True)
class Prompt:
    """One input, not yet tokenized. It is a copy: any part of a message keeps all of it alive."""

    path: str  # the field that it came from
    content: "str | Conversation | array[int]"
    size: int  # bytes, as a measure of the work and the memory that it takes

    @property
    def chat(self) -> Conversation | None:
        return self.content if isinstance(self.content, Conversation) else None


@dataclass(frozen=True, slots=True)
class ValidRequest:
    prompts: tuple[Prompt, ...]  # the prompt, then the negative one if there is guidance
    choices: int
    sampling: SamplingOptions
    max_queue_time: float | None
    priority: int
    tenant: str
    cache_salt: str
    adapter: int  # its place among the model's, from 1. 0 is the base.
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    constraint: Constraint | None = None
    reply: ReplyOptions | None = None
    truncation: pb.Truncation.ValueType = pb.TRUNCATION_UNSPECIFIED
    rolling: Rolling | None = None
    prompt_logprobs: bool = False
    continuations: tuple[Prompt, ...] = ()  # of a ScoreRequest, one for each choice
    options_size: int = 0  # bytes that all but the texts and the constraint take

    @property
    def has_only_chats(self) -> bool:
        return all(prompt.chat for prompt in self.prompts)


def validate(
    request: pb.GenerateRequest, model: ServedModel, max_running: int, tenant: str
) -> ValidRequest:
    """Raises INVALID_REQUEST with each field that is wrong."""
    check = Checks()
    if request.request_id:
        check.request_id(request.request_id)
    prompts = [_prompt(check, request, "input", "")]
    if request.HasField("guidance"):
        prompts.append(_prompt(check, request.guidance, "negative", "guidance."))
        if check.that(request.guidance.HasField("scale"), "guidance.scale", "is required"):
            check.within(request.guidance.scale, -100, 100, "guidance.scale")

    max_tokens = request.max_tokens if request.HasField("max_tokens") else None
    check.that(max_tokens is None or max_tokens >= 1, "max_tokens", "must be at least 1")
    choices = request.n if request.HasField("n") else 1
    if check.within(choices, 1, limits.MAX_CHOICES, "n"):
        sequences = choices * len(prompts)
        rule = f"makes {sequences} sequences, and this server runs at most {max_running} at once"
        check.that(sequences <= max_running, "n" if choices > 1 else "guidance", rule)
    cache_salt = _cache_salt(check, request.cache_salt)
    rolling = validate_rolling(check, request, model.context_window)

    if check.that(request.truncation in pb.Truncation.values(), "truncation", "is not known"):
        all_chats = all(prompt is None or prompt.chat for prompt in prompts)
        drops_turns = request.truncation not in (pb.TRUNCATION_UNSPECIFIED, pb.TRUNCATION_KEEP_END)
        check.that(all_chats or not drops_turns, "truncation", "can drop turns only from a chat")
    if request.truncation and not rolling:
        most = model.context_window - 2
        rule = f"must be at most {most} with truncation, to leave room for a prompt"
        check.that((max_tokens or 0) <= most, "max_tokens", rule)

    sampling, stop = _sampling(check, request, model), _stop_strings(check, request.stop)
    stop_size = sum(len(string.encode()) for string in stop)
    entries = len(request.sampling.logit_bias) + len(request.stop_token_ids)
    valid = ValidRequest(
        prompts=tuple(prompt for prompt in prompts if prompt),
        max_tokens=max_tokens,
        choices=choices,
        sampling=sampling,
        stop=stop,
        max_queue_time=_queue_time(check, request),
        constraint=validate_constraint(check, request),
        reply=validate_reply(
            check, request, prompts[0].chat if prompts[0] else None, model.formats
        ),
        truncation=request.truncation,
        rolling=rolling,
        prompt_logprobs=request.prompt_logprobs,
        priority=request.priority,
        tenant=tenant,
        cache_salt=cache_salt,
        adapter=_adapter(check, request.adapter, model),
        options_size=stop_size + _ENTRY_BYTES * entries,
    )
    check.finish(request)
    return valid


def validate_score(
    request: pb.ScoreRequest, model: ServedModel, max_running: int, tenant: str
) -> ValidRequest:
    check = Checks()
    context, sent = _prompt(check, request, "input", ""), request.continuations
    check.that(sent, "continuations", "must have at least one")
    most = min(limits.MAX_CONTINUATIONS, max_running)
    found = [
        _prompt(check, each, "content", f"continuations[{index}].")
        for index, each in enumerate(
            sent if check.at_most(sent, most, "continuations", "entries") else ()
        )
    ]
    continuations = tuple(filter(None, found))
    size = sum(each.size for each in continuations)
    check.at_most(range(size), limits.MAX_PROMPT_BYTES, "continuations", "bytes")
    valid = ValidRequest(
        prompts=(context,) if context else (),
        choices=len(continuations),
        sampling=SamplingOptions(logprobs=1),  # the likeliest token says whether one is greedy
        max_queue_time=_queue_time(check, request),
        priority=request.priority,
        tenant=tenant,
        cache_salt=_cache_salt(check, request.cache_salt),
        adapter=_adapter(check, request.adapter, model),
        continuations=continuations,
    )
    check.finish(request)
    return valid


def validate_tokenize(request: pb.TokenizeRequest) -> Prompt:
    check = Checks()
    prompt = _prompt(check, request, "input", "")
    check.finish(request)
    assert prompt is not None
    return prompt


def validate_detokenize(request: pb.DetokenizeRequest) -> Sequence[int]:
    check = Checks()
    check.at_most(request.token_ids, limits.MAX_DETOKENIZE_IDS, "token_ids", "ids")
    check.finish(request)
    return array("i", request.token_ids)


def check_token_ids(check: Checks, ids: Sequence[int], path: str, model: ServedModel) -> None:
    in_range = not ids or (min(ids) >= 0 and max(ids) < model.vocab_size)
    if not (in_range and model.missing_ids.isdisjoint(ids)):
        foreign = next(each for each in ids if not model.has_token(each))
        rule = f"has the token id {foreign}, which is not in the vocabulary of {model.vocab_size}"
        check.that(False, path, rule)


def _prompt(check: Checks, message: Any, oneof: str, prefix: str) -> Prompt | None:
    name = message.WhichOneof(oneof)
    if name is None:
        first, *others = (field.name for field in message.DESCRIPTOR.oneofs_by_name[oneof].fields)
        check.that(False, prefix + first, f"is required, or else {' or '.join(others)}")
        return None
    path, value = prefix + name, getattr(message, name)
    if isinstance(value, pb.TokenIds):
        fits = check.at_most(value.ids, limits.MAX_PROMPT_IDS, f"{path}.ids", "ids")
        return Prompt(f"{path}.ids", array("i", value.ids if fits else ()), 4 * len(value.ids))

    content = value if isinstance(value, str) else validate_chat(check, value, path)
    texts = [content] if isinstance(content, str) else content.texts()
    size = sum(len(text.encode()) for text in texts)
    check.at_most(range(size), limits.MAX_PROMPT_BYTES, path, "bytes")
    if not isinstance(content, str):
        parts = len(content.tools) + sum(1 + len(each.tool_calls) for each in content.messages)
        size += _MESSAGE_BYTES * parts + sum(len(each.role) for each in content.messages)
    return Prompt(path, content, size)


def _sampling(check: Checks, request: pb.GenerateRequest, model: ServedModel) -> SamplingOptions:
    sampling: Any = request.sampling
    values: dict[str, Any] = {}
    for name, (low, high) in _SAMPLING_RANGES.items():
        if sampling.HasField(name):
            values[name] = getattr(sampling, name)
            check.within(values[name], low, high, f"sampling.{name}")
        elif (default := getattr(model.defaults, name, None)) is not None:
            values[name] = default
    check.that(values.get("top_p") != 0, "sampling.top_p", "must be above 0")
    if values.get("top_k", 0) >= model.vocab_size:
        values["top_k"] = 0

    path = "sampling.logit_bias"
    if check.at_most(sampling.logit_bias, limits.MAX_LOGIT_BIAS_ENTRIES, path, "entries"):
        biases = values["logit_bias"] = dict(sampling.logit_bias)
        check_token_ids(check, list(biases), path, model)
        rule = "must have values from -100 to 100"
        check.that(all(-100 <= bias <= 100 for bias in biases.values()), path, rule)

    check.within(request.logprobs, 0, limits.MAX_LOGPROBS, "logprobs")
    check.that(request.min_tokens >= 0, "min_tokens", "must be at least 0")
    return SamplingOptions(
        **values,
        seed=sampling.seed if sampling.HasField("seed") else secrets.randbits(64),
        guidance_scale=request.guidance.scale if request.HasField("guidance") else 1.0,
        stop_ids=_stop_ids(check, request, model),
        min_tokens=request.min_tokens,
        logprobs=request.logprobs if request.HasField("logprobs") else None,
    )


def _stop_ids(check: Checks, request: pb.GenerateRequest, model: ServedModel) -> frozenset[int]:
    path = "stop_token_ids"
    if not check.at_most(request.stop_token_ids, limits.MAX_STOP_TOKEN_IDS, path, "ids"):
        return frozenset()
    check_token_ids(check, request.stop_token_ids, path, model)
    stop_ids = frozenset(request.stop_token_ids).union(() if request.ignore_eos else model.eos_ids)
    if request.min_tokens > 0:
        leaves_one = sum(map(model.has_token, stop_ids)) < model.vocab_size - len(model.missing_ids)
        check.that(leaves_one, path, "leaves no token to generate before min_tokens")
    return stop_ids


def _stop_strings(check: Checks, strings: Sequence[str]) -> tuple[str, ...]:
    if not check.at_most(strings, limits.MAX_STOP_STRINGS, "stop", "strings"):
        return ()
    for index, string in enumerate(strings):
        check.that(string, f"stop[{index}]", "must not be empty")
        check.at_most(string.encode(), limits.MAX_STOP_BYTES, f"stop[{index}]", "bytes")
    return tuple(strings)


def _cache_salt(check: Checks, salt: str) -> str:
    check.at_most(salt.encode(), limits.MAX_CACHE_SALT_BYTES, "cache_salt", "bytes")
    return salt


def _adapter(check: Checks, name: str, model: ServedModel) -> int:
    if name in model.adapters:
        return model.adapters.index(name) + 1
    if name and check.at_most(name.encode(), limits.MAX_ADAPTER_BYTES, "adapter", "bytes"):
        known = f"has {', '.join(model.adapters) or 'none'}"
        check.that(False, "adapter", clip(f"is not an adapter of this server, which {known}"))
    return 0


def _queue_time(check: Checks, request: pb.GenerateRequest | pb.ScoreRequest) -> float | None:
    if not request.HasField("max_queue_time"):
        return None
    duration = request.max_queue_time
    seconds = duration.seconds + duration.nanos / 1e9
    in_range = 0 <= seconds <= limits.MAX_QUEUE_SECONDS and 0 <= duration.nanos < 10**9
    check.that(in_range, "max_queue_time", f"must be from 0 to {limits.MAX_QUEUE_SECONDS} seconds")
    return seconds
