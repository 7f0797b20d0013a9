"""What a route gives the exchange: the requests to make, and how to write what they return."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter
from typing import Any, ClassVar

from pydantic_core import to_json

from pagewarden import AsyncClient, FinishReason, GenerateResponse
from pagewarden.v1.inference_pb2 import ModelInfoResponse, Usage
from pagewarden_gateway import errors, limits
from pagewarden_gateway.api.logprobs import Spellings
from pagewarden_gateway.api.options import Keywords
from pagewarden_gateway.errors import HttpError
from pagewarden_gateway.field_names import FieldNames

FINISH_REASONS = {
    FinishReason.FINISH_REASON_UNSPECIFIED: None,
    FinishReason.FINISH_REASON_STOP: "stop",
    FinishReason.FINISH_REASON_LENGTH: "length",
    FinishReason.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class Reply(ABC):
    """A stream is `opening`, the `events` of each message, and then `closing` or `failure`."""

    requests: Sequence[Keywords]  # one for each prompt
    choices = 1  # of each

    def __init__(self, body: Any, model: ModelInfoResponse, names: FieldNames) -> None:
        """Raises HttpError, and adds the route's own field names to `names`."""
        self.is_streamed: bool = body.stream
        self.spellings = Spellings()

    def check_size(self, model: ModelInfoResponse, names: FieldNames) -> None:
        """Raises HttpError. The pool does not bound what the gateway holds of a whole reply."""
        most = self.choices * sum(_most_logprobs(request, model) for request in self.requests)
        if most > limits.MAX_HELD_LOGPROBS and not self.is_streamed:
            rule = f"may come to {most} entries, and a reply holds {limits.MAX_HELD_LOGPROBS}"
            raise errors.invalid(names.of("logprobs"), f"{rule}. Ask for fewer, or stream it")

    async def prepare(self, client: AsyncClient) -> None:
        """Asks for what else the reply will need, once its requests are admitted."""
        return

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, message: GenerateResponse) -> bytes: ...

    @abstractmethod
    def closing(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def failure(self, error: HttpError) -> bytes: ...

    @abstractmethod
    def whole(self, messages: Sequence[GenerateResponse], usage: Usage) -> dict[str, Any]: ...


class ChoicesReply(Reply):
    """The frame that chats and completions share."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Any, model: ModelInfoResponse, names: FieldNames) -> None:
        super().__init__(body, model, names)
        self.choices = 1 if body.n is None else body.n
        self._ends_with_usage = body.stream and body.stream_options.include_usage
        self._head: dict[str, Any] = {
            "id": self.id_prefix + uuid.uuid4().hex,
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.adapter or model.model,
        }
        # Written once, since a stream repeats it for every token.
        head = self._head | ({"usage": None} if self._ends_with_usage else {})
        self._chunk_start = b"data: " + to_json(head)[:-1] + b',"choices":['

    @abstractmethod
    def whole_choice(self, message: GenerateResponse) -> dict[str, Any]:
        """`message` is all of a choice's messages as one."""

    def chunk(self, choice: dict[str, Any]) -> bytes:
        return self._chunk_start + to_json(choice) + b"]}\n\n"

    def closing(self, usage: Usage) -> bytes:
        last = self._head | {"choices": [], "usage": self.usage(usage)}
        return (_event(last) if self._ends_with_usage else b"") + b"data: [DONE]\n\n"

    def failure(self, error: HttpError) -> bytes:
        return _event(error.body)

    def whole(self, messages: Sequence[GenerateResponse], usage: Usage) -> dict[str, Any]:
        index = attrgetter("index")
        joined = [_join(list(own)) for _, own in groupby(sorted(messages, key=index), index)]
        return self._head | {
            "choices": [*map(self.whole_choice, joined)],
            "usage": self.usage(usage),
        }

    def usage(self, usage: Usage) -> dict[str, Any]:
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        } | own_usage(usage)


def own_usage(usage: Usage) -> dict[str, int]:
    """What OpenAI has no name for, where it happened."""
    return {
        name: count for name in ("truncated_tokens", "rolls") if (count := getattr(usage, name))
    }


def _most_logprobs(request: Keywords, model: ModelInfoResponse) -> int:
    """Of one choice."""
    if request["logprobs"] is None:
        return 0
    tokens = request["max_tokens"] or model.limits.default_max_tokens
    if request.get("prompt_logprobs"):  # a text counts a token for each character
        tokens += len(request.get("prompt") or request.get("prompt_ids", ()))
    if request["rolling"] is False:
        tokens = min(tokens, model.context_window)
    return int(tokens * (1 + request["logprobs"]))


def _event(data: object) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"


def _join(messages: Sequence[GenerateResponse]) -> GenerateResponse:
    joined = GenerateResponse()
    for message in messages:
        joined.MergeFrom(message)  # appends the lists
    joined.text = "".join(message.text for message in messages)
    joined.reasoning = "".join(message.reasoning for message in messages)
    del joined.tool_calls[:]
    pieces = (piece for message in messages for piece in message.tool_calls)
    for index, group in groupby(pieces, attrgetter("index")):
        call = list(group)
        arguments = "".join(piece.arguments for piece in call)
        joined.tool_calls.add(index=index, id=call[0].id, name=call[0].name, arguments=arguments)
    return joined
