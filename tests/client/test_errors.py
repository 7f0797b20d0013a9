import pickle
from types import SimpleNamespace

import grpc
import pytest
from google.rpc import error_details_pb2

import pagewarden
from tests.client.scripted import piece, status

CAPACITY = {"required_pages": 33, "total_pages": 32, "sequences": 2, "max_tokens_that_fit": 96}
BUSY = {"cause": "no_wait", "required_pages": 9, "available_pages": 0}


@pytest.fixture
def raised(scripted, connect):
    def fail_with(error):
        scripted.error = error
        with pytest.raises(pagewarden.PagewardenError) as caught:
            connect(scripted.address).complete("Hi")
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy)) == (caught.type, str(caught.value))
        assert vars(copy) == vars(caught.value)
        return copy

    return fail_with


@pytest.mark.parametrize(
    ("reason", "kind", "attributes"),
    [
        ("PROMPT_TOO_LONG", "PromptTooLongError", {"prompt_tokens": 600, "context_window": 512}),
        ("EXCEEDS_CACHE_CAPACITY", "ExceedsCacheCapacityError", CAPACITY),
        ("NO_CHAT_TEMPLATE", "NoChatTemplateError", {}),
        ("TOOLS_NOT_SUPPORTED", "ToolsNotSupportedError", {}),
        ("CACHE_BUSY", "CacheBusyError", BUSY),
        ("DUPLICATE_REQUEST_ID", "DuplicateRequestIdError", {}),
        ("SLOW_CONSUMER", "SlowConsumerError", {}),
        ("UNAUTHENTICATED", "UnauthenticatedError", {}),
        ("PERMISSION_DENIED", "PermissionDeniedError", {}),
        ("REQUEST_CANCELLED", "RequestCancelledError", {}),
        ("STARTING", "StartingError", {}),
        ("DRAINING", "DrainingError", {}),
        ("ENGINE_UNAVAILABLE", "EngineUnavailableError", {}),
        ("INTERNAL", "InternalError", {"incident_id": "abc"}),
        ("NOT_INVENTED_YET", "PagewardenError", {}),
    ],
)
def test_each_reason_has_its_class(raised, reason, kind, attributes):
    error = raised(status(reason, grpc.StatusCode.ABORTED, **attributes))
    assert type(error) is getattr(pagewarden, kind)
    assert (error.code, error.reason) == (grpc.StatusCode.ABORTED, reason)
    assert (str(error), error.replica_id, error.retry_after) == ("No.", "r1", None)
    assert {name: getattr(error, name) for name in attributes} == attributes


def test_violations(raised):
    details = error_details_pb2.BadRequest(
        field_violations=[
            {"field": "n", "description": "big"},
            {"field": "a.b", "description": "?"},
        ]
    )
    error = raised(status("INVALID_REQUEST", grpc.StatusCode.INVALID_ARGUMENT, details))
    assert error.violations == {"n": "big", "a.b": "?"}


@pytest.mark.parametrize("seconds", [0, 1.25])
def test_retry_after(raised, seconds):
    retry = error_details_pb2.RetryInfo()
    retry.retry_delay.FromMilliseconds(int(seconds * 1000))
    assert raised(status("STARTING", grpc.StatusCode.UNAVAILABLE, retry)).retry_after == seconds


def test_a_reason_from_another_domain_is_not_ours(raised):
    assert type(raised(status("DRAINING", domain="proxy"))) is pagewarden.TransportError


def test_unreadable_details_keep_the_code(raised):
    trailers = [("grpc-status-details-bin", b"\xff")]
    code = grpc.StatusCode.DATA_LOSS
    error = raised(SimpleNamespace(code=code, details="Odd.", trailing_metadata=trailers))
    assert (type(error), error.code, error.message) == (pagewarden.TransportError, code, "Odd.")


def test_an_error_in_mid_stream(scripted, connect):
    scripted.messages = [piece("a")]
    scripted.hold = True
    stream = connect(scripted.address).generate("Hi")
    assert next(stream).text == "a"
    scripted.stop()
    with pytest.raises(pagewarden.TransportError):
        next(stream)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("complete", ["Hi"]),
        ("cancel", ["a"]),
        ("list_requests", []),
        ("cache_stats", []),
        ("model_info", []),
        ("health", []),
    ],
)
def test_no_server(connect, dead_address, method, arguments):
    with pytest.raises(pagewarden.TransportError) as caught:
        getattr(connect(dead_address), method)(*arguments)
    assert caught.value.code == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_timeout(scripted, connect, timeout):
    scripted.hold = True
    with pytest.raises(pagewarden.DeadlineExceededError):
        connect(scripted.address).complete("Hi", timeout=timeout)


def test_an_infinite_timeout_does_not_expire(scripted, connect):
    assert connect(scripted.address).health(timeout=float("inf"))
