"""Lets a benchmark clean up however it is told to stop."""

import signal


def unwind_on_signals() -> None:
    """Makes SIGTERM and SIGHUP act like Ctrl-C, so that every `finally` runs."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
