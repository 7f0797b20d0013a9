"""How a Generate or Score call ended, and its one log line. Neither holds prompt or output text."""

from dataclasses import dataclass
from typing import Any

import structlog

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_engine.api import Request
from pagewarden_service.errors import ApiError
from pagewarden_service.streaming.call import Call
from pagewarden_service.text.reply_stream import ReplyStream

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Outcome:
    request_id: str
    model: str | None  # None until it is loaded
    call: Call | None  # None if it was refused before tokenizing
    ending: ApiError | str  # the error, "finished", or "closed" by the client or its deadline
    started_at: float  # on the monotonic clock, like the request's own times
    ended_at: float
    is_score: bool = False

    @property
    def name(self) -> str:
        return self.ending.reason if isinstance(self.ending, ApiError) else self.ending

    @property
    def request(self) -> Request | None:
        return self.call.request if self.call else None

    @property
    def adapter(self) -> str | None:
        return self.call.adapter if self.call else None

    @property
    def computed_until(self) -> float:
        """When the engine was done with it. A slow reader's stream ends later."""
        return (self.request and self.request.settled_at) or self.ended_at

    @property
    def queue_seconds(self) -> float:
        return self.request.queue_time if self.request else 0.0

    @property
    def completion_tokens(self) -> int:
        return sum(stream.sent_tokens for stream in self.call.streams) if self.call else 0

    @property
    def scored_tokens(self) -> int:
        choices = self.request.choices if self.request and self.is_score else []
        return sum(len(choice.output) for choice in choices)

    @property
    def rolls(self) -> int:
        return sum(stream.rolls for stream in self.call.streams) if self.call else 0

    @property
    def replies(self) -> list[ReplyStream]:
        """Empty, unless the request parts its replies."""
        return [stream.reply for stream in self.call.streams if stream.reply] if self.call else []

    @property
    def reasoning_tokens(self) -> int:
        return sum(reply.reasoning_tokens for reply in self.replies)

    @property
    def tool_calls(self) -> int:
        return sum(reply.calls for reply in self.replies)

    @property
    def finish_reasons(self) -> list[str]:
        if self.call is None or self.ending != "finished" or self.is_score:
            return []
        reasons = [stream.finish_reason for stream in self.call.streams]
        names = map(pb.FinishReason.Name, reasons or [pb.FINISH_REASON_CANCELLED])
        return [name.removeprefix("FINISH_REASON_").lower() for name in names]

    @property
    def operation_attributes(self) -> dict[str, str]:
        """What the GenAI conventions ask of both spans and metrics."""
        is_chat = self.call is not None and self.call.is_chat
        generating = "chat" if is_chat else "text_completion"
        return {
            "gen_ai.operation.name": "score" if self.is_score else generating,
            "gen_ai.provider.name": "pagewarden",
        } | ({"gen_ai.request.model": self.model} if self.model else {})


def log_outcome(outcome: Outcome) -> None:
    line: dict[str, Any] = {"request_id": outcome.request_id, "outcome": outcome.name}
    if outcome.adapter:
        line["adapter"] = outcome.adapter
    if isinstance(error := outcome.ending, ApiError):
        line |= error.metadata
        if error.violations:
            line["fields"] = [violation.field for violation in error.violations]
    if outcome.finish_reasons:
        line["finish_reasons"] = outcome.finish_reasons
    if request := outcome.request:
        line |= {
            "prompt_tokens": len(request.spec.prompts[0]),
            "cached_tokens": request.cached_tokens,
            "completion_tokens": outcome.completion_tokens,
            "required_pages": request.required_pages,
            "queue_seconds": round(outcome.queue_seconds, 3),
        }
    if outcome.replies:
        line |= {"reasoning_tokens": outcome.reasoning_tokens, "tool_calls": outcome.tool_calls}
    counts = {"rolls": outcome.rolls, "scored_tokens": outcome.scored_tokens}
    line |= {name: count for name, count in counts.items() if count}
    seconds = round(outcome.ended_at - outcome.started_at, 3)
    # Refusals cost a caller nothing, so only their lines can flood the log.
    was_served = outcome.completion_tokens + outcome.scored_tokens > 0
    log.info("request", **line, seconds=seconds, always=was_served)
