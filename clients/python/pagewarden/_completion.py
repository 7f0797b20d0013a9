"""A whole answer, gathered from the messages of its stream."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from pagewarden.v1.inference_pb2 import (
    FinishReason,
    GenerateResponse,
    LengthLimit,
    TokenLogprobs,
    Usage,
)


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
        finish_reason=last.finish_reason,
        length_limit=last.length_limit,
        usage=last.usage,
        seed=last.seed,
        replica_id=last.replica_id,
    )
