"""The errors that a call can raise: one class for each reason that a server gives."""

from collections.abc import Mapping
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

__all__ = [
    "CacheBusyError",
    "DeadlineExceededError",
    "DrainingError",
    "DuplicateRequestIdError",
    "EngineUnavailableError",
    "ExceedsCacheCapacityError",
    "InternalError",
    "InvalidRequestError",
    "NoChatTemplateError",
    "PagewardenError",
    "PermissionDeniedError",
    "PromptTooLongError",
    "RequestCancelledError",
    "SlowConsumerError",
    "StartingError",
    "ToolsNotSupportedError",
    "TransportError",
    "UnauthenticatedError",
]

_DOMAIN = "pagewarden"
_STATUS_TRAILER = "grpc-status-details-bin"
_PUSHBACK_TRAILER = "grpc-retry-pushback-ms"


class PagewardenError(Exception):
    """A call failed. Raised as it is for a reason that is newer than this client."""

    def __init__(
        self,
        message: str,
        *,
        code: grpc.StatusCode = grpc.StatusCode.UNKNOWN,
        reason: str = "",
        metadata: Mapping[str, str] | None = None,
        retry_after: float | None = None,
    ) -> None:
        # Pickle rebuilds an exception from its args and then restores its attributes, so only the
        # message may be positional or required.
        super().__init__(message)
        self.message = message
        self.code = code
        self.reason = reason  # empty for gRPC's own errors
        self.metadata = dict(metadata or {})
        self.retry_after = retry_after  # seconds; None unless the server suggests a retry
        self._pushback = 0.0  # seconds to wait, even to try another replica

    @property
    def replica_id(self) -> str:
        """The replica that gave the error. Empty if none did."""
        return self.metadata.get("replica_id", "")


class InvalidRequestError(PagewardenError):
    """The request breaks a rule. `violations` maps each field's path to what is wrong with it."""

    def __init__(
        self, message: str, *, violations: Mapping[str, str] | None = None, **status: Any
    ) -> None:
        super().__init__(message, **status)
        self.violations = dict(violations or {})


class PromptTooLongError(PagewardenError):
    """A prompt leaves no room for an answer in the context window."""

    @property
    def prompt_tokens(self) -> int:
        return int(self.metadata["prompt_tokens"])

    @property
    def context_window(self) -> int:
        return int(self.metadata["context_window"])


class ExceedsCacheCapacityError(PagewardenError):
    """The request needs more pages than the whole pool has, so no retry can succeed."""

    @property
    def required_pages(self) -> int:
        return int(self.metadata["required_pages"])

    @property
    def total_pages(self) -> int:
        return int(self.metadata["total_pages"])

    @property
    def sequences(self) -> int:
        return int(self.metadata["sequences"])

    @property
    def max_tokens_that_fit(self) -> int:
        """0 if the prompts alone are too big."""
        return int(self.metadata["max_tokens_that_fit"])


class NoChatTemplateError(PagewardenError):
    """The model has no chat template, so it takes only `prompt` or `prompt_ids`."""


class ToolsNotSupportedError(PagewardenError):
    """The model has no tool format that the server knows."""


class CacheBusyError(PagewardenError):
    """The request fits the pool, but its pages are taken for now."""

    @property
    def cause(self) -> str:
        """Why it waits no longer, such as "no_wait", "queue_timeout" or "tenant_share"."""
        return self.metadata["cause"]

    @property
    def required_pages(self) -> int:
        return int(self.metadata["required_pages"])

    @property
    def available_pages(self) -> int:
        return int(self.metadata["available_pages"])


class DuplicateRequestIdError(PagewardenError):
    """A live request already has this `request_id`."""


class SlowConsumerError(PagewardenError):
    """The stream was left unread for too long, so the server ended the request."""


class UnauthenticatedError(PagewardenError):
    """The server wants an API key, and the call had none that it knows."""


class PermissionDeniedError(PagewardenError):
    """The call names a tenant, and its key is not an operator's."""


class RequestCancelledError(PagewardenError):
    """A `score` call was ended by `cancel`."""


class StartingError(PagewardenError):
    """The server is still loading its model."""


class DrainingError(PagewardenError):
    """The server is shutting down."""


class EngineUnavailableError(PagewardenError):
    """The process that runs the model is gone."""


class InternalError(PagewardenError):
    """A fault in the server."""

    @property
    def incident_id(self) -> str:
        """Finds the traceback in the server's log."""
        return self.metadata["incident_id"]


class TransportError(PagewardenError):
    """An error from gRPC itself, such as a refused connection. `code` tells which."""


class DeadlineExceededError(TransportError):
    """The call outlasted its `timeout`. If it was being retried, `last_refusal` says why."""

    last_refusal: PagewardenError | None = None


_BY_REASON: Mapping[str, type[PagewardenError]] = {
    "INVALID_REQUEST": InvalidRequestError,
    "PROMPT_TOO_LONG": PromptTooLongError,
    "EXCEEDS_CACHE_CAPACITY": ExceedsCacheCapacityError,
    "NO_CHAT_TEMPLATE": NoChatTemplateError,
    "TOOLS_NOT_SUPPORTED": ToolsNotSupportedError,
    "CACHE_BUSY": CacheBusyError,
    "DUPLICATE_REQUEST_ID": DuplicateRequestIdError,
    "SLOW_CONSUMER": SlowConsumerError,
    "UNAUTHENTICATED": UnauthenticatedError,
    "PERMISSION_DENIED": PermissionDeniedError,
    "REQUEST_CANCELLED": RequestCancelledError,
    "STARTING": StartingError,
    "DRAINING": DrainingError,
    "ENGINE_UNAVAILABLE": EngineUnavailableError,
    "INTERNAL": InternalError,
}


def _from_rpc_error(failure: grpc.RpcError) -> PagewardenError:
    code = failure.code()
    message = failure.details() or code.name
    info = error_details_pb2.ErrorInfo()
    retry = error_details_pb2.RetryInfo()
    bad_request = error_details_pb2.BadRequest()
    trailers: Any = failure.trailing_metadata() or ()  # pairs, in a different type for grpc.aio
    try:
        for key, value in trailers:
            if key == _STATUS_TRAILER:
                for detail in status_pb2.Status.FromString(value).details:
                    for known in (info, retry, bad_request):
                        detail.Unpack(known)  # does nothing unless the types match
    except DecodeError:
        info.Clear()

    if info.domain != _DOMAIN:
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return DeadlineExceededError(message, code=code)
        return TransportError(message, code=code)

    error = _BY_REASON.get(info.reason, PagewardenError)(
        message, code=code, reason=info.reason, metadata=info.metadata
    )
    if retry.HasField("retry_delay"):
        error.retry_after = retry.retry_delay.ToNanoseconds() / 1e9
    for key, value in trailers:
        if key == _PUSHBACK_TRAILER and value.isdecimal():
            error._pushback = int(value) / 1000
    if isinstance(error, InvalidRequestError):
        error.violations = {each.field: each.description for each in bad_request.field_violations}
    return error
