"""The certificates of both sides: those shown to callers, and those used to call the server."""

import asyncio
import signal
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import click

from pagewarden import AsyncClient, Tls
from pagewarden_gateway.reloading import Reloadable
from pagewarden_gateway.settings import Settings
from pagewarden_gateway.upstream import Upstream


class _LatestContext(ssl.SSLContext):
    """A listener keeps one context for life, so this one hands each connection to the latest.

    Loading files into a context would only add authorities, and would let old sessions resume.
    """

    contexts: Reloadable[ssl.SSLContext]

    def wrap_bio(self, *arguments: Any, **keywords: Any) -> ssl.SSLObject:
        return self.contexts.value.wrap_bio(*arguments, **keywords)


@asynccontextmanager
async def kept_current(settings: Settings) -> AsyncIterator[tuple[Upstream, ssl.SSLContext | None]]:
    """The server, and the listener's context. Both follow their files, and SIGHUP."""
    # A client that is replaced serves its streams to their end, and closes when they drop it.
    files = (settings.server_tls_ca, settings.server_tls_cert, settings.server_tls_key)
    clients = Reloadable("server_certificates", partial(_client, settings), *files)
    followed: list[Reloadable[Any]] = [clients]
    context = None
    if settings.tls_cert:
        files = (settings.tls_cert, settings.tls_key, settings.tls_client_ca)
        context = _LatestContext(ssl.PROTOCOL_TLS_SERVER)
        context.contexts = Reloadable("certificates", partial(_context, *files), *files)
        followed.append(context.contexts)

    def reload() -> None:
        for each in followed:
            each.ask()

    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload)
    followers = [asyncio.create_task(each.follow()) for each in followed]
    try:
        yield Upstream(lambda: clients.value), context
    finally:
        for follower in followers:
            follower.cancel()
        await clients.value.close()


def _client(settings: Settings) -> AsyncClient:
    tls = Tls(
        ca=settings.server_tls_ca,
        cert=settings.server_tls_cert,
        key=settings.server_tls_key,
        server_name=settings.server_tls_name,
    )
    uses_tls = settings.server_tls or tls != Tls()
    try:
        return AsyncClient(",".join(settings.server), tls=tls if uses_tls else None)
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _context(cert: str, key: str | None, client_ca: str | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        flags = "--tls-cert and --tls-key"
        context.load_cert_chain(cert, key, password="")  # never prompt
        if client_ca:
            flags = "--tls-client-ca"
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError:
        cause = "expected PEM certificates, and an unencrypted key that matches"
        raise click.ClickException(f"{flags}: {cause}.") from None
    except OSError as error:
        raise click.ClickException(f"{flags}: {error.strerror}.") from None
    return context
