"""A whole answer, gathered from the messages of its stream."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, cast

from google.protobuf.descriptor import EnumDescriptor

from pagewarden.v1.inference_pb2 import (
    FinishReason,
    GenerateResponse,
    LengthLimit,
    TokenLogprobs,
    Usage,
)


class _Named(int):
    """A value of one of the proto's enums. It is that integer, and prints as its name."""

    _enum: ClassVar[EnumDescriptor]

    def __repr__(self) -> str:
        value = self._enum.values_by_number.get(self)
        return value.name if value else int.__repr__(self)  # a newer server's has no name here


class _FinishReason(_Named):
    _enum = FinishReason.DESCRIPTOR


class _LengthLimit(_Named):
    _enum = LengthLimit.DESCRIPTOR


@dataclass(frozen=True, slots=True, kw_only=True)
class Choice:
    """One of a request's `n` answers. The fields mean what they do in GenerateResponse."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[TokenLogprobs]
    finish_reason: "FinishReason.ValueType"
    length_limit: "LengthLimit.ValueType"
    usage: Usage
    seed: int
    replica_id: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """Every choice of a request, in order of index."""

    request_id: str
    choices: list[Choice]
    prompt_logprobs: list[TokenLogprobs]  # if asked for: one for each token but the first

    @property
    def text(self) -> str:
        """The text of the first choice."""
        return self.choices[0].text

    @property
    def finish_reason(self) -> "FinishReason.ValueType":
        """Why the first choice ended."""
        return self.choices[0].finish_reason

    @property
    def usage(self) -> Usage:
        """What the whole request used: its prompt once, and the tokens of every choice."""
        total = Usage()
        total.CopyFrom(self.choices[0].usage)
        total.completion_tokens = sum(choice.usage.completion_tokens for choice in self.choices)
        return total


def gather(request_id: str, messages: Iterable[GenerateResponse]) -> Completion:
    by_index: defaultdict[int, list[GenerateResponse]] = defaultdict(list)
    for message in messages:
        by_index[message.index].append(message)
    choices = [_join(by_index[index]) for index in sorted(by_index)]
    scores = [entry for message in by_index[0] for entry in message.prompt_logprobs]
    return Completion(request_id=request_id, choices=choices, prompt_logprobs=scores)


def _join(messages: list[GenerateResponse]) -> Choice:
    last = messages[-1]
    return Choice(
        index=last.index,
        text="".join(message.text for message in messages),
        token_ids=[token for message in messages for token in message.token_ids],
        logprobs=[entry for message in messages for entry in message.logprobs],
        finish_reason=cast("FinishReason.ValueType", _FinishReason(last.finish_reason)),
        length_limit=cast("LengthLimit.ValueType", _LengthLimit(last.length_limit)),
        usage=last.usage,
        seed=last.seed,
        replica_id=last.replica_id,
    )
