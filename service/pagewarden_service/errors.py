"""Every error that a client can get. Their messages are written here, and hold nothing internal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from google.protobuf.message import Message
from google.rpc import error_details_pb2, status_pb2
from grpc import StatusCode

from pagewarden_engine import errors as engine
from pagewarden_service import limits

DOMAIN = "pagewarden"
_CODES = {
    "INVALID_REQUEST": StatusCode.INVALID_ARGUMENT,
    "PROMPT_TOO_LONG": StatusCode.INVALID_ARGUMENT,
    "EXCEEDS_CACHE_CAPACITY": StatusCode.FAILED_PRECONDITION,
    "NO_CHAT_TEMPLATE": StatusCode.FAILED_PRECONDITION,
    "TOOLS_NOT_SUPPORTED": StatusCode.FAILED_PRECONDITION,
    "CACHE_BUSY": StatusCode.RESOURCE_EXHAUSTED,
    "DUPLICATE_REQUEST_ID": StatusCode.ALREADY_EXISTS,
    "SLOW_CONSUMER": StatusCode.ABORTED,
    "REQUEST_CANCELLED": StatusCode.ABORTED,  # clients take CANCELLED for a server that stopped
    "STARTING": StatusCode.UNAVAILABLE,
    "DRAINING": StatusCode.UNAVAILABLE,
    "ENGINE_UNAVAILABLE": StatusCode.UNAVAILABLE,
    "UNAUTHENTICATED": StatusCode.UNAUTHENTICATED,
    "PERMISSION_DENIED": StatusCode.PERMISSION_DENIED,
    "INTERNAL": StatusCode.INTERNAL,
}
REASONS = frozenset(_CODES)

# In seconds. A long forecast is an unsure one, so it is cut short.
MIN_RETRY_DELAY, RETRY_DELAY, MAX_RETRY_DELAY = 0.05, 1.0, 30.0
# gRPC waits out the pushback even to try another replica, which may be idle. It must not be zero,
# which can leave a stream of grpcio 1.86 waiting until its deadline.
MAX_PUSHBACK = 1.0
_MAX_QUOTED_BYTES = 240  # percent-encoding can triple it, and it is in the trailers three times
_MAX_VIOLATIONS = 6  # keeps the trailers under 4 KB


class Violation(NamedTuple):
    field: str  # a path, such as "sampling.top_p"
    rule: str  # completes a sentence that begins with the field


@dataclass(eq=False)
class ApiError(Exception):
    """An error in the form that the contract promises. Only these reach a client."""

    reason: str
    message: str
    metadata: Mapping[str, int | str] = field(default_factory=dict)
    violations: Sequence[Violation] = ()
    retry_delay: float | None = None

    @property
    def code(self) -> StatusCode:
        return _CODES[self.reason]

    def trailers(self, replica_id: str) -> tuple[tuple[str, str | bytes], ...]:
        metadata = {key: str(value) for key, value in self.metadata.items()}
        details: list[Message] = [
            error_details_pb2.ErrorInfo(
                reason=self.reason, domain=DOMAIN, metadata=metadata | {"replica_id": replica_id}
            )
        ]
        if self.violations:
            bad_request = error_details_pb2.BadRequest()
            for path, rule in self.violations:
                bad_request.field_violations.add(field=path, description=rule)
            details.append(bad_request)
        pushback: tuple[tuple[str, str], ...] = ()
        if self.retry_delay is not None:
            retry = error_details_pb2.RetryInfo()
            retry.retry_delay.FromMilliseconds(round(self.retry_delay * 1000))
            details.append(retry)
            if self.reason == "CACHE_BUSY":
                milliseconds = round(min(self.retry_delay, MAX_PUSHBACK) * 1000)
                pushback = (("grpc-retry-pushback-ms", str(milliseconds)),)

        status = status_pb2.Status(code=self.code.value[0], message=self.message)
        for detail in details:
            status.details.add().Pack(detail)
        return (("grpc-status-details-bin", status.SerializeToString()), *pushback)


def release_frames(error: BaseException | None) -> None:
    """Frees the request that a traceback's frames hold.

    A frame that names its error forms a cycle with it, and the collector, which counts objects and
    not bytes, would leave gigabytes of those.
    """
    while error is not None and error.__traceback__ is not None:
        error.__traceback__ = None
        error = error.__context__


def clip(text: str) -> str:
    """Makes a template's or a grammar's own complaint into the end of a short, plain sentence."""
    line = " ".join("".join(c if c.isprintable() else " " for c in text[:1000]).split())
    return line.encode()[:_MAX_QUOTED_BYTES].decode(errors="ignore").rstrip(".")


def invalid_request(*violations: Violation) -> ApiError:
    listed = violations[:_MAX_VIOLATIONS]
    message = " ".join(f"{path} {rule}." for path, rule in listed[:3])
    return ApiError("INVALID_REQUEST", message, violations=listed)


def prompt_too_long(
    prompt_tokens: int, context_window: int, what: str, window_name: str, remedy: str
) -> ApiError:
    return ApiError(
        "PROMPT_TOO_LONG",
        f"{what} has {prompt_tokens} tokens, and the {window_name} holds {context_window}, the "
        f"answer included. Shorten it to {context_window - 1} tokens or fewer, {remedy}.",
        {"prompt_tokens": prompt_tokens, "context_window": context_window},
    )


def continuation_too_long(tokens: int, context_window: int, path: str) -> ApiError:
    return ApiError(
        "PROMPT_TOO_LONG",
        f"The context and {path} have {tokens} tokens together, and the context window holds "
        f"{context_window}. Shorten either.",
        {"prompt_tokens": tokens, "context_window": context_window},
    )


def reply_too_large(size: int) -> ApiError:
    rule = f"has a reply of {size} bytes, and the limit is {limits.MAX_REPLY_BYTES}"
    return invalid_request(Violation("request", f"{rule}. Send it in parts"))


def grammar_stuck() -> ApiError:
    rule = "reached a dead end, or grew too complex to follow, partway through. Simplify it"
    return invalid_request(Violation("constraint", rule))


def no_chat_template() -> ApiError:
    return ApiError(
        "NO_CHAT_TEMPLATE",
        "This model has no chat template. Send prompt or prompt_ids instead of chat.",
    )


def tools_not_supported() -> ApiError:
    return ApiError(
        "TOOLS_NOT_SUPPORTED",
        "This model's chat template has no tool format that the server knows. Send no tools, or "
        "have its operator name one with --tool-format.",
    )


def duplicate_request_id() -> ApiError:
    return ApiError(
        "DUPLICATE_REQUEST_ID",
        "A live request already has this request_id. Use another, or cancel that one first.",
    )


def slow_consumer(seconds: float) -> ApiError:
    return ApiError(
        "SLOW_CONSUMER",
        f"The client read nothing from this stream for {seconds:g} seconds, so it was ended. "
        "Read messages as they come.",
    )


def fell_behind() -> ApiError:
    return ApiError(
        "SLOW_CONSUMER",
        "The client fell too far behind this stream, so it was ended. Read messages as they come.",
    )


def unauthenticated() -> ApiError:
    return ApiError(
        "UNAUTHENTICATED",
        'This server needs a valid API key. Send it as the metadata "authorization: Bearer KEY".',
    )


def permission_denied() -> ApiError:
    return ApiError("PERMISSION_DENIED", "Only an operator may set tenant. Leave it empty.")


def request_cancelled() -> ApiError:
    return ApiError("REQUEST_CANCELLED", "This request was ended by the Cancel RPC.")


def starting() -> ApiError:
    return _unavailable("STARTING", "The server is loading its model.")


def draining() -> ApiError:
    return _unavailable("DRAINING", "The server is shutting down.")


def engine_unavailable() -> ApiError:
    return _unavailable("ENGINE_UNAVAILABLE", "The process that runs the model has stopped.")


def internal(incident_id: str) -> ApiError:
    return ApiError(
        "INTERNAL",
        f"The server failed on this request. Give its operator the incident id {incident_id}.",
        {"incident_id": incident_id},
    )


def exceeds_capacity(error: engine.ExceedsCapacityError) -> ApiError:
    sequences = error.choices * (2 if error.guided else 1)
    causes, remedies = [], ["shorten the prompts" if error.guided else "shorten the prompt"]
    if error.budget_that_fits:
        remedies.insert(0, f"set max_tokens to {error.budget_that_fits} or less")
    if error.rolls:
        remedies = ["lower rolling.window", *remedies[:-1]]  # a shorter prompt fills it as well
    if error.scores:
        remedies = ["shorten the context", "score fewer or shorter continuations"]
    elif error.choices > 1:
        causes.append(f"n is {error.choices}")
        remedies.append("lower n")
    if error.guided:
        causes.append("guidance adds one" + " for each choice" * (error.choices > 1))
        remedies.append("drop guidance")
    why = f" ({sequences} sequences, because {' and '.join(causes)})" if causes else ""
    *others, last = remedies
    advice = f"{', '.join(others)}, or {last}" if others else last
    holder = "this tenant may take" if error.is_share else "the server has"
    return ApiError(
        "EXCEEDS_CACHE_CAPACITY",
        f"This request needs {error.required_pages} cache pages{why} and {holder} "
        f"{error.total_pages}. {advice.capitalize()}.",
        {
            "required_pages": error.required_pages,
            "total_pages": error.total_pages,
            "sequences": sequences,
            "max_tokens_that_fit": error.budget_that_fits,
        },
    )


_BUSY_CAUSES = {
    engine.BusyCause.NO_WAIT: "max_queue_time is zero",
    engine.BusyCause.QUEUE_FULL: "the queue is full",
    engine.BusyCause.QUEUE_TIMEOUT: "it has waited for all of max_queue_time",
    engine.BusyCause.WOULD_BE_LATE: "it could not start before its deadline",
    engine.BusyCause.TENANT_SHARE: "this tenant's other requests hold all that it may take",
    engine.BusyCause.TENANT_QUEUE_FULL: "this tenant has as many waiting as it may",
}


def cache_busy(error: engine.CacheBusyError) -> ApiError:
    required, available = error.required_pages, error.available_pages
    obstacle = (
        f"This request needs {required} cache pages, {available} are available"
        if required > available
        else "The server is busy with other requests"
    )
    return ApiError(
        "CACHE_BUSY",
        f"{obstacle}, and {_BUSY_CAUSES[error.cause]}. Retry later, or on another replica.",
        {"cause": error.cause.value, "required_pages": required, "available_pages": available},
        retry_delay=min(max(error.estimated_wait, MIN_RETRY_DELAY), MAX_RETRY_DELAY),
    )


def line_busy(purpose: str, cause: engine.BusyCause) -> ApiError:
    if cause is engine.BusyCause.QUEUE_FULL:
        return _busy(f"Too many requests are waiting to be {purpose}.", cause)
    return _busy(f"This request has waited too long to be {purpose}.", cause)


def slow_upload() -> ApiError:
    return _busy("This request took too long to arrive.", engine.BusyCause.QUEUE_TIMEOUT)


def too_many_calls() -> ApiError:
    return _busy("Too many calls of this RPC are open.", engine.BusyCause.QUEUE_FULL)


def replies_unread() -> ApiError:
    return _busy("Too many large replies are waiting to be read.", engine.BusyCause.QUEUE_FULL)


def _busy(what: str, cause: engine.BusyCause) -> ApiError:
    """For want of something other than pages."""
    return ApiError(
        "CACHE_BUSY",
        f"{what} Retry later, or on another replica.",
        {"cause": cause.value, "required_pages": 0, "available_pages": 0},
        retry_delay=RETRY_DELAY,
    )


def _unavailable(reason: str, what: str) -> ApiError:
    message = f"{what} Retry later, or on another replica."
    return ApiError(reason, message, retry_delay=RETRY_DELAY)
