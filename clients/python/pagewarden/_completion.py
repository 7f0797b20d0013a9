"""A whole answer, gathered from the messages of its stream."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from itertools import groupby
from operator import attrgetter
from typing import Any, ClassVar, cast

from google.protobuf.descriptor import EnumDescriptor

from pagewarden._tools import ToolCall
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
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)  # without one that was cut short

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a chat's next message."""
        others = {"reasoning": self.reasoning, "tool_calls": list(map(asdict, self.tool_calls))}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in others.items() if v}


@dataclass(frozen=True, slots=True, kw_only=True)
class Completion:
    """Every choice of a request, in order of index."""

    request_id: str
    choices: list[Choice]
    prompt_logprobs: list[TokenLogprobs]  # if asked for: one for each token but the first

    @staticmethod
    def of(messages: Iterable[GenerateResponse]) -> "Completion":
        """Gathers the messages of a stream, for one who has shown them as they came."""
        kept = list(messages)
        return gather(kept[0].request_id if kept else "", kept)

    @property
    def text(self) -> str:
        """The text of the first choice."""
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        """The reasoning of the first choice, if the request split it from the text."""
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls of the first choice."""
        return self.choices[0].tool_calls

    @property
    def message(self) -> dict[str, Any]:
        """The first choice as a chat's next message."""
        return self.choices[0].message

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
        total.reasoning_tokens = sum(choice.usage.reasoning_tokens for choice in self.choices)
        total.rolls = sum(choice.usage.rolls for choice in self.choices)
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
        reasoning="".join(message.reasoning for message in messages),
        tool_calls=list(_whole_calls(messages)),
    )


def _whole_calls(messages: list[GenerateResponse]) -> Iterator[ToolCall]:
    pieces = (piece for message in messages for piece in message.tool_calls)
    for _, group in groupby(pieces, attrgetter("index")):
        call = list(group)
        with suppress(json.JSONDecodeError):  # it was cut short
            arguments = json.loads("".join(piece.arguments for piece in call))
            yield ToolCall(call[0].id, call[0].name, arguments)
