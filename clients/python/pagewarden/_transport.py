"""What the sync and the async client share about talking gRPC."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import grpc

from pagewarden.errors import _from_rpc_error

DEFAULT_ADDRESS = "127.0.0.1:50051"

CHANNEL_OPTIONS = (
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
    ("grpc.max_receive_message_length", 16 << 20),  # a TokenizeResponse can reach 8 MiB
)

_LONGEST_TIMEOUT = 1e8  # seconds; gRPC's clock overflows on far more, and ends the call at once


def rpc_timeout(seconds: float | None) -> float | None:
    if seconds is None:
        return None
    if math.isnan(seconds):
        raise ValueError("timeout must be a number of seconds, not NaN")
    return min(seconds, _LONGEST_TIMEOUT)


@contextmanager
def typed_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as failure:
        raise _from_rpc_error(failure) from None
