"""Structured logs on standard error, in the server's form. Requests are in the server's log."""

import logging
import os
import sys

import structlog


def configure(level: str, form: str) -> None:
    # Otherwise gRPC's core writes lines of its own when a connection breaks.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    on_terminal = sys.stderr.isatty()
    as_text = form == "text" or (form == "auto" and on_terminal)
    stamps: list[structlog.typing.Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,  # plain: a richer traceback would show prompts
    ]
    renderer = (
        structlog.dev.ConsoleRenderer(colors=on_terminal, sort_keys=False, pad_event_to=0)
        if as_text
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[*stamps, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    libraries = logging.StreamHandler()
    libraries.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=stamps))
    # Their warnings are about what a client sent, so any client could fill the log with them.
    logging.basicConfig(handlers=[libraries], level=logging.ERROR, force=True)
