"""The gateway process's life: listen, serve, drain."""

import asyncio
import gc
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from ipaddress import ip_address
from typing import cast

import click
import structlog
import uvicorn
import uvloop

from pagewarden_gateway import limits, logs, tls
from pagewarden_gateway.http.connection import Connection
from pagewarden_gateway.http.exchange import Exchanges
from pagewarden_gateway.http.routes import build_app
from pagewarden_gateway.settings import Settings

log = structlog.get_logger()

_LAST_WORDS = 1  # seconds for the errors that end a drain to reach their clients
_SPARE_DESCRIPTORS = 512  # for the replicas, and Python's own


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own raises the signal again at the end, and a drain is no failure."""
        yield


def run(settings: Settings) -> None:
    """Serves until it is told to stop. Raises ClickException if it cannot start."""
    logs.configure(settings.log_level, settings.log_format)
    uvloop.run(_serve(settings))


async def _serve(settings: Settings) -> None:
    async with tls.kept_current(settings) as (upstream, context):
        exchanges = Exchanges(upstream)
        most = _allowed_connections(settings.max_connections)
        connection = partial(Connection, settings=settings, max_connections=most)
        config = uvicorn.Config(
            build_app(exchanges, settings.cors_origin),
            http=cast("type[asyncio.Protocol]", connection),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            h11_max_incomplete_event_size=limits.MAX_HEADER_BYTES,
            timeout_keep_alive=limits.IDLE_SECONDS,
        )
        config.load()
        config.ssl = context
        server, listener = _Uvicorn(config), _listen(settings)
        stops = _requests_to_stop(settings)
        gc.freeze()  # spares later collections the walk over all that start-up made
        _announce(listener, settings)
        serving = asyncio.create_task(server.serve([listener]))
        await _either(serving, stops, None)

        log.info("gateway_draining", seconds=settings.drain_timeout)
        server.should_exit = True
        await _either(serving, stops, settings.drain_timeout)
        exchanges.cut_short()
        await asyncio.wait([serving], timeout=_LAST_WORDS)
        if serving.done():
            serving.result()
        log.info("gateway_stopped")


async def _either(
    serving: asyncio.Task[None], stops: asyncio.Queue[None], seconds: float | None
) -> None:
    stop = asyncio.create_task(stops.get())
    await asyncio.wait([serving, stop], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    stop.cancel()


def _requests_to_stop(settings: Settings) -> asyncio.Queue[None]:
    loop, stops = asyncio.get_running_loop(), asyncio.Queue[None]()

    def on_end_of_input() -> None:
        loop.remove_reader(sys.stdin)
        stops.put_nowait(None)

    for number in (signal.SIGTERM, signal.SIGINT):
        if settings.inherited_socket is None:
            loop.add_signal_handler(number, stops.put_nowait, None)
        else:  # an init system may signal every process, and the server's streams still need us
            signal.signal(number, signal.SIG_IGN)
    if settings.inherited_socket is not None:
        loop.add_reader(sys.stdin, on_end_of_input)
    return stops


def _listen(settings: Settings) -> socket.socket:
    if settings.inherited_socket is not None:
        return socket.socket(fileno=settings.inherited_socket)
    host, port = settings.listen
    is_v6 = ":" in host
    try:
        family = socket.AF_INET6 if is_v6 else socket.AF_INET
        return socket.create_server((host, port), family=family, dualstack_ipv6=is_v6)
    except (OSError, ValueError, TypeError) as error:
        raise click.ClickException(f"--listen cannot be used: {error}.") from None


def _allowed_connections(wanted: int) -> int:
    """Takes as many file descriptors as the system allows, up to what we have use for."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = _SPARE_DESCRIPTORS + limits.SPARE_CONNECTIONS
    allowed = wanted + spare if hard == resource.RLIM_INFINITY else min(wanted + spare, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return min(wanted, max(allowed - spare, allowed // 2))


def _announce(listener: socket.socket, settings: Settings) -> None:
    host, port = listener.getsockname()[:2]
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    scheme = "https" if settings.tls_cert else "http"
    log.info("gateway_ready", url=f"{scheme}://{address}/v1", pid=os.getpid())
    if settings.server_tls_cert and not (settings.tls_client_ca or ip_address(host).is_loopback):
        detail = "Anyone who can reach this address calls with the gateway's certificate."
        log.warning("open_to_all", detail=f"{detail} Set --tls-client-ca, or require keys.")
