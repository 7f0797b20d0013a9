"""Turns any exception into an ApiError. What the client may not see goes to the log."""

import secrets
import time
import traceback

import structlog
from opentelemetry import trace

from pagewarden_engine import errors as engine
from pagewarden_service import errors
from pagewarden_service.errors import ApiError

log = structlog.get_logger()

REPEAT_WINDOW = 60.0  # seconds in which one traceback is logged only once

_recent: dict[str, tuple[str, float]] = {}  # a traceback's first incident, and when it was


def to_api_error(error: BaseException) -> ApiError:
    match error:
        case ApiError():
            return error
        case engine.ExceedsCapacityError():
            return errors.exceeds_capacity(error)
        case engine.CacheBusyError():
            return errors.cache_busy(error)
        case engine.GrammarStuckError():
            return errors.grammar_stuck()
        case engine.DrainingError():
            return errors.draining()
        case engine.EngineUnavailableError():
            return errors.engine_unavailable()
        case engine.RequestFaultError():
            return _record(error.detail)
        case _:
            return _record("".join(traceback.format_exception(error)))


def _record(detail: str) -> ApiError:
    """Every incident gets a line, so its id can be found. A repeat points to the first."""
    incident_id, now = secrets.token_hex(8), time.monotonic()
    while _recent and now - _recent[oldest := next(iter(_recent))][1] > REPEAT_WINDOW:
        del _recent[oldest]
    first, _ = _recent.setdefault(detail, (incident_id, now))
    cause = {"exception": detail} if first == incident_id else {"same_as": first}
    log.error("incident", incident_id=incident_id, **cause, always=True)
    event = {"exception.stacktrace": detail, "pagewarden.incident_id": incident_id}
    trace.get_current_span().add_event("exception", event)
    return errors.internal(incident_id)
