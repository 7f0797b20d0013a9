"""Structured logs on standard error, with repeats rate-limited."""

import logging
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import structlog
from structlog.typing import EventDict, Processor, WrappedLogger

from pagewarden_service.telemetry.log_sink import LogSink

log = structlog.get_logger()

BURST = 50
LINES_PER_SECOND = 2.0


@dataclass(slots=True)
class _Bucket:
    allowance: float
    updated_at: float
    suppressed: int = 0


class RepeatLimiter:
    """Limits each tenant's lines of each kind. The next that passes says how many were dropped.

    A line with `always=True` is exempt: that is for lines whose number real work already bounds.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._buckets: dict[tuple[object, ...], _Bucket] = {}

    def __call__(self, logger: WrappedLogger, method: str, line: EventDict) -> EventDict:
        if line.pop("always", False):
            return line
        now = self._clock()
        # A library's message may hold anything, so its lines are counted together.
        ours = line["event"], line.get("outcome"), line.get("tenant")
        kind = (line["logger"],) if "logger" in line else ours
        bucket = self._buckets.setdefault(kind, _Bucket(BURST, now))
        earned = (now - bucket.updated_at) * LINES_PER_SECOND
        bucket.allowance, bucket.updated_at = min(bucket.allowance + earned, BURST), now
        if bucket.allowance < 1:
            bucket.suppressed += 1
            raise structlog.DropEvent
        bucket.allowance -= 1
        if bucket.suppressed:
            line["suppressed"], bucket.suppressed = bucket.suppressed, 0
        return line


class _LibraryHandler(logging.Handler):
    """Brings the lines of libraries such as grpc and asyncio into the same format and limits."""

    def emit(self, record: logging.LogRecord) -> None:
        write = log.error if record.levelno >= logging.ERROR else log.warning
        write(record.getMessage(), logger=record.name, exc_info=record.exc_info)


def configure(level: str, form: str) -> None:
    on_terminal = sys.stderr.isatty()
    renderer: Processor
    if form == "text" or (form == "auto" and on_terminal):
        renderer = structlog.dev.ConsoleRenderer(
            colors=on_terminal,
            sort_keys=False,
            pad_event_to=0,
            exception_formatter=structlog.dev.plain_traceback,  # a richer one would show prompts
        )
    else:
        renderer = structlog.processors.JSONRenderer()
    sink = LogSink(sys.stderr.fileno())

    def add_lost_lines(logger: WrappedLogger, method: str, line: EventDict) -> EventDict:
        return {**line, "lost_lines": sink.lost_lines} if sink.lost_lines else line

    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            RepeatLimiter(),
            add_lost_lines,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=lambda: sink,
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(handlers=[_LibraryHandler()], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def progress_logger(event: str, every: float = 2.0) -> Callable[[int, int], None]:
    """Returns f(done_bytes, total_bytes), which logs at the start, at the end and now and then."""
    last_at, last_percent = -every, -1

    def report(done: int, total: int) -> None:
        nonlocal last_at, last_percent
        now, percent = time.monotonic(), 100 * done // max(total, 1)
        if percent != last_percent and (percent == 100 or now - last_at >= every):
            last_at, last_percent = now, percent
            log.info(event, percent=percent, total_mb=round(total / 1e6))

    return report
