"""Checks a request's rolling window, and the length of the answer that it allows."""

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_engine.api import Rolling
from pagewarden_service import limits
from pagewarden_service.intake.checks import Checks


def validate_rolling(
    check: Checks, request: pb.GenerateRequest, context_window: int
) -> Rolling | None:
    if not request.HasField("rolling"):
        return None
    window = request.rolling.window if request.rolling.HasField("window") else context_window
    if check.within(window, 2, context_window, "rolling.window"):
        check.within(request.rolling.keep_tokens, 0, window - 2, "rolling.keep_tokens")

    rule = "is required with rolling, since nothing else bounds the answer"
    check.that(request.HasField("max_tokens"), "max_tokens", rule)
    most, given = limits.MAX_ROLLING_TOKENS, "rolling"
    if request.HasField("logprobs"):
        most = limits.MAX_ROLLING_LOGPROBS // (1 + max(request.logprobs, 0))
        given += " and these logprobs"
    if request.n > 1:
        most //= request.n
        given += f", for each of {request.n} choices"
    check.that(request.max_tokens <= most, "max_tokens", f"must be at most {most} with {given}")
    return Rolling(window, request.rolling.keep_tokens)
