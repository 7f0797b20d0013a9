"""Gives up an attempt at one replica that is connected, but has stopped answering.

The ring passes over a replica that refuses connections or is not healthy. One whose machine is lost
would hold the call until a ping fails. A deadline cannot tell it from a long prompt, so a replica
that is late with its first word is asked for its health.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from pagewarden import _affinity
from pagewarden._transport import Headers
from pagewarden.errors import TransportError

_PROBE_AFTER = _affinity.QUEUE_SECONDS + 0.5
_PROBE_TIMEOUT = 1.0  # seconds


@contextmanager
def watched(
    channel: grpc.Channel, headers: Headers, cancel: Callable[[], object]
) -> Iterator[None]:
    """If the replica that `headers` lead to is silent, cancels and raises TransportError."""
    verdict = threading.Lock()  # taken by whichever comes first, the reply or the probe

    def probe() -> None:
        try:
            check = health_pb2_grpc.HealthStub(channel).Check
            check(health_pb2.HealthCheckRequest(), metadata=headers, timeout=_PROBE_TIMEOUT)
        except grpc.RpcError as error:
            if _is_silence(error) and verdict.acquire(blocking=False):
                cancel()
        except ValueError:
            pass  # the channel was closed

    timer = threading.Timer(_PROBE_AFTER, probe)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if not verdict.acquire(blocking=False):
            raise _silent()


@contextmanager
def watched_in_loop(
    channel: grpc.aio.Channel, headers: Headers, cancel: Callable[[], object]
) -> Iterator[None]:
    """`watched`, for asyncio."""
    is_silent = False

    async def probe() -> None:
        nonlocal is_silent
        await asyncio.sleep(_PROBE_AFTER)
        try:
            check = health_pb2_grpc.HealthStub(channel).Check
            await check(health_pb2.HealthCheckRequest(), metadata=headers, timeout=_PROBE_TIMEOUT)
        except grpc.RpcError as error:
            if is_silent := _is_silence(error):
                cancel()
        except grpc.aio.UsageError:
            pass  # the channel was closed

    task = asyncio.create_task(probe())
    try:
        yield
    finally:
        task.cancel()
    if is_silent:  # the reply came just too late
        raise _silent()


def _is_silence(error: grpc.RpcError) -> bool:
    return error.code() == grpc.StatusCode.DEADLINE_EXCEEDED


def _silent() -> TransportError:
    message = "The replica does not answer."
    return TransportError(message, code=grpc.StatusCode.UNAVAILABLE)
