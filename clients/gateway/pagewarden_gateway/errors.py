"""Every error that a client can get, in OpenAI's form. None holds anything internal."""

import math
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import grpc
import structlog

from pagewarden import InvalidRequestError, PagewardenError, PromptTooLongError
from pagewarden_gateway.field_names import FieldNames

log = structlog.get_logger()

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.FAILED_PRECONDITION: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.PERMISSION_DENIED: 403,
    grpc.StatusCode.ABORTED: 408,
    grpc.StatusCode.ALREADY_EXISTS: 409,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_RETRY_SECONDS = 1.0
_MAX_PARAM_LENGTH = 200


@dataclass(eq=False)
class HttpError(Exception):
    status: int
    code: str
    message: str
    param: str | None = None
    figures: Mapping[str, int | str] = field(default_factory=dict)
    retry_after: float = _RETRY_SECONDS

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": self.message, "type": _TYPES.get(self.status, kind)}
        return {"error": {**self.figures, **error, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {
                "retry-after": str(math.ceil(self.retry_after)),
                "retry-after-ms": str(math.ceil(self.retry_after * 1000)),  # the SDKs prefer it
            }
        return {"www-authenticate": "Bearer"} if self.status == 401 else {}


def invalid(param: str | None, rule: str) -> HttpError:
    """`rule` completes a sentence that begins with the field."""
    param = param and param[:_MAX_PARAM_LENGTH]
    return HttpError(400, "invalid_request", f"{param or 'The body'} {rule}.", param)


def bad_key() -> HttpError:
    message = 'This needs a valid API key. Send it as the header "Authorization: Bearer KEY".'
    return HttpError(401, "invalid_api_key", message)


def too_large() -> HttpError:
    return HttpError(413, "request_too_large", "The body is too large. Send it in parts.")


def busy(what: str) -> HttpError:
    figures: dict[str, int | str] = {"required_pages": 0, "available_pages": 0}
    message = f"{what} Retry later."
    return HttpError(429, "cache_busy", message, figures=figures | {"cause": "queue_full"})


def cancelled() -> HttpError:
    # The SDKs would retry a 408, a 409 or a 5xx, and so undo the cancellation.
    return HttpError(499, "cancelled", "The request was cancelled, by its id.")


def draining() -> HttpError:
    return HttpError(503, "draining", "The gateway is shutting down. Retry later.")


def unavailable(what: str = "No server answers.") -> HttpError:
    return HttpError(503, "unavailable", f"{what} Retry later.")


def incident(exception: Exception) -> HttpError:
    incident_id = secrets.token_hex(8)
    log.error("incident", incident_id=incident_id, exc_info=exception)
    message = (
        f"The gateway failed on this request. Give its operator the incident id {incident_id}."
    )
    return HttpError(500, "internal", message, figures={"incident_id": incident_id})


def from_server(error: PagewardenError, names: FieldNames) -> HttpError:
    if not error.reason:  # gRPC's own words name addresses
        return too_large() if error.code == grpc.StatusCode.RESOURCE_EXHAUSTED else unavailable()
    if error.reason == "UNAUTHENTICATED":
        return bad_key()
    if error.reason == "REQUEST_CANCELLED":
        return cancelled()
    if isinstance(error, InvalidRequestError) and error.violations:
        faults = [(names.of(path), names.in_rule(rule)) for path, rule in error.violations.items()]
        message = " ".join(f"{param} {rule}." for param, rule in faults[:3])
        return HttpError(400, "invalid_request", message, faults[0][0])
    code, message = error.reason.lower(), names.in_advice(error.message)
    if isinstance(error, PromptTooLongError):
        code = "context_length_exceeded"
        # Routers such as LiteLLM know this error by these words, not by its code.
        message = f"This model's maximum context length is exceeded. {message}"
    return HttpError(
        _STATUSES.get(error.code, 500),
        code,
        message,
        names.blamed_for(error.reason, error.message),
        {
            name: int(value) if re.fullmatch("[0-9]+", value) and name != "incident_id" else value
            for name, value in sorted(error.metadata.items())
            if name != "replica_id"  # a host's name
        },
        error.retry_after or _RETRY_SECONDS,
    )
