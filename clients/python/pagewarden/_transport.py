"""What the sync and the async client share about talking gRPC."""

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

import grpc

from pagewarden import _affinity
from pagewarden._target import Route
from pagewarden.errors import _from_rpc_error

DEFAULT_ADDRESS = "127.0.0.1:50051"
SERVICE_CONFIG = json.loads(Path(__file__).with_name("service_config.json").read_bytes())

_CHANNEL_OPTIONS = (
    # By default channels share connections, and a new client would inherit another's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # The defaults, 1 s rising to 120 s, keep calls failing long after a server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Finds a peer that died without closing its socket. Servers allow a ping every 10 s.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),  # gRPC's core times a keepalive ping by this one
    ("grpc.http2.max_pings_without_data", 0),  # a queued request is silent for up to an hour
    ("grpc.max_receive_message_length", -1),  # the longest Detokenize depends on the vocabulary
    ("grpc.enable_retries", 0),  # see _attempts.py
)

_LONGEST_TIMEOUT = 1e8  # seconds; gRPC's clock overflows on far more, and ends the call at once

Headers = tuple[tuple[str, str], ...]


def channel_options(
    route: Route, authority: str | None, *, by_affinity: bool
) -> list[tuple[str, int | str]]:
    options: list[tuple[str, int | str]] = [*_CHANNEL_OPTIONS]
    options.append(("grpc.enable_http_proxy", int(route.may_use_proxy)))
    if authority is not None:
        options.append(("grpc.default_authority", authority))
    # Health checking would hide a lone server's own account of why it is not ready.
    if route.is_fleet:
        config = {key: SERVICE_CONFIG[key] for key in ("loadBalancingConfig", "healthCheckConfig")}
        if by_affinity:
            config["loadBalancingConfig"] = [_affinity.RING]
            # The time allowed to connect. The ring holds a call for all of it, by default 20 s.
            options.append(("grpc.min_reconnect_backoff_ms", 1000))
        options.append(("grpc.service_config", json.dumps(config)))
    return options


def trace_headers() -> Headers:
    """The W3C trace context of the current span, if there is one."""
    if "opentelemetry.trace" not in sys.modules:  # then no span exists, and importing it is slow
        return ()
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return tuple(headers.items())


class _Keywords(TypedDict):
    timeout: float | None
    metadata: Headers


class CallOptions:
    """The deadline and the headers of one call, which may take several RPCs."""

    def __init__(self, timeout: float | None, headers: Headers, affinity: str = "") -> None:
        if timeout is not None and math.isnan(timeout):
            raise ValueError("timeout must be a number of seconds, not NaN")
        self._deadline = (
            None if timeout is None else time.monotonic() + min(timeout, _LONGEST_TIMEOUT)
        )
        self.affinity: Headers = ((_affinity.HEADER, affinity),) if affinity else ()
        self._headers = headers + self.affinity

    def seconds_left(self) -> float:
        return math.inf if self._deadline is None else max(0.0, self._deadline - time.monotonic())

    def now(self) -> _Keywords:
        """The keywords of an RPC that starts now."""
        left = None if self._deadline is None else self._deadline - time.monotonic()
        return {"timeout": left, "metadata": self._headers}


@contextmanager
def typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        failure.__traceback__ = None  # its cycle would keep a dropped stream running
        raise _from_rpc_error(failure) from None
