"""Typed clients for a pagewarden server."""

from pagewarden._access import Tls, using_key
from pagewarden._async_client import AsyncClient, AsyncStream
from pagewarden._client import Client, Stream
from pagewarden._completion import Choice, Completion
from pagewarden._many import complete_many, complete_many_async
from pagewarden._request import ChatOptions, GenerateOptions, Rolling, ScoreOptions
from pagewarden._tools import ToolCall
from pagewarden.errors import (
    CacheBusyError,
    DeadlineExceededError,
    DrainingError,
    DuplicateRequestIdError,
    EngineUnavailableError,
    ExceedsCacheCapacityError,
    InternalError,
    InvalidRequestError,
    NoChatTemplateError,
    PagewardenError,
    PermissionDeniedError,
    PromptTooLongError,
    RequestCancelledError,
    SlowConsumerError,
    StartingError,
    ToolsNotSupportedError,
    TransportError,
    UnauthenticatedError,
)
from pagewarden.v1.inference_pb2 import FinishReason, GenerateResponse, LengthLimit

__all__ = [
    "AsyncClient",
    "AsyncStream",
    "CacheBusyError",
    "ChatOptions",
    "Choice",
    "Client",
    "Completion",
    "DeadlineExceededError",
    "DrainingError",
    "DuplicateRequestIdError",
    "EngineUnavailableError",
    "ExceedsCacheCapacityError",
    "FinishReason",
    "GenerateOptions",
    "GenerateResponse",
    "InternalError",
    "InvalidRequestError",
    "LengthLimit",
    "NoChatTemplateError",
    "PagewardenError",
    "PermissionDeniedError",
    "PromptTooLongError",
    "RequestCancelledError",
    "Rolling",
    "ScoreOptions",
    "SlowConsumerError",
    "StartingError",
    "Stream",
    "Tls",
    "ToolCall",
    "ToolsNotSupportedError",
    "TransportError",
    "UnauthenticatedError",
    "complete_many",
    "complete_many_async",
    "using_key",
]
