"""The one log line that each Generate call gets. It never holds prompt or output text."""

from typing import Any

import structlog

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_service.call import Call
from pagewarden_service.errors import ApiError

log = structlog.get_logger()


def log_outcome(request_id: str, call: Call | None, ending: ApiError | str, seconds: float) -> None:
    """`ending` is the error, "finished", or "closed" by the client or its deadline."""
    line: dict[str, Any] = {"request_id": request_id, "outcome": ending}
    if isinstance(ending, ApiError):
        line |= {"outcome": ending.reason, **ending.metadata}
        if ending.violations:
            line["fields"] = [violation.field for violation in ending.violations]
    elif ending == "finished" and call:
        reasons = [stream.finish_reason for stream in call.streams]
        line["finish_reasons"] = [
            pb.FinishReason.Name(reason).removeprefix("FINISH_REASON_").lower()
            for reason in reasons or [pb.FINISH_REASON_CANCELLED]
        ]

    generated = 0
    if call and (request := call.request):
        generated = sum(stream.sent_tokens for stream in call.streams)
        line |= {
            "prompt_tokens": len(request.spec.prompts[0]),
            "cached_tokens": request.cached_tokens,
            "completion_tokens": generated,
            "required_pages": request.required_pages,
            "queue_seconds": round(request.queue_time, 3),
        }
    # Refusals cost a caller nothing, so only their lines can flood the log.
    log.info("request", **line, seconds=round(seconds, 3), always=generated > 0)
