"""The errors that the engine raises."""

from dataclasses import dataclass
from enum import StrEnum


class StartupError(Exception):
    """The model cannot be served as configured. The message is one line, for the operator."""


class RestartsExhaustedError(Exception):
    """Worker after worker was lost, and none got anything done."""


class InvariantError(Exception):
    """The engine's books are wrong. Nothing catches this: serving on would break a promise."""


class RequestError(Exception):
    """Why one request was refused or ended early."""


@dataclass(eq=False)
class ExceedsCapacityError(RequestError):
    """The request would not fit even in an empty pool."""

    required_pages: int
    total_pages: int
    choices: int
    guided: bool
    budget_that_fits: int  # 0 if the prompts alone are too big
    rolls: bool = False
    scores: bool = False  # its choices are continuations
    is_share: bool = False  # total_pages is the tenant's share of the pool


class BusyCause(StrEnum):
    NO_WAIT = "no_wait"
    QUEUE_FULL = "queue_full"
    QUEUE_TIMEOUT = "queue_timeout"
    WOULD_BE_LATE = "would_be_late"
    TENANT_SHARE = "tenant_share"
    TENANT_QUEUE_FULL = "tenant_queue_full"


@dataclass(eq=False)
class CacheBusyError(RequestError):
    """The request would fit, but not now."""

    cause: BusyCause
    required_pages: int  # 0 if it was refused before it was tokenized
    available_pages: int
    estimated_wait: float  # seconds until a retry is likely to be taken


class DrainingError(RequestError):
    """The server is shutting down."""


class GrammarStuckError(RequestError):
    """The grammar compiled, but following it outgrew the parser's limits or reached a dead end."""


class EngineUnavailableError(RequestError):
    """There is no worker to run the request."""


@dataclass(eq=False)
class RequestFaultError(RequestError):
    """This request, and no other, broke the model."""

    detail: str  # for the log only: it may hold a traceback
