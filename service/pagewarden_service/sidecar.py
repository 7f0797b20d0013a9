"""Keeps a gateway running beside the server, for --http-listen."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
from pathlib import Path

import grpc
import structlog

from pagewarden_engine.errors import StartupError
from pagewarden_service.flag_types import Address
from pagewarden_service.settings import Settings

log = structlog.get_logger()

_RESTART_SECONDS = 1
_DRAIN_SECONDS = 1  # it stops after the server, so it has only last words to pass on
_STOP_SECONDS = 3


class Sidecar:
    """The server holds the HTTP port, so a caller waits while the gateway starts or is replaced.

    The gateway calls over a private socket, and so needs no certificate of its own. It gives its
    callers the server's TLS, and the server still checks their keys.
    """

    def __init__(self, address: Address, settings: Settings, server: grpc.aio.Server) -> None:
        """Raises StartupError."""
        self._settings = settings
        self._process: asyncio.subprocess.Process | None = None
        host = address.host.strip("[]")
        family, is_v6 = (socket.AF_INET6, True) if ":" in host else (socket.AF_INET, False)
        try:
            self._listener = socket.create_server(
                (host, address.port), family=family, dualstack_ipv6=is_v6
            )
        except (OSError, ValueError, TypeError) as error:
            raise StartupError(f"--http-listen {address} cannot be used: {error}.") from None
        self.address = address._replace(port=self._listener.getsockname()[1])
        try:
            self._folder = tempfile.TemporaryDirectory(prefix="pagewarden-")  # ours alone
            self._target = f"unix:{Path(self._folder.name, 'grpc')}"
            server.add_insecure_port(self._target)
        except (OSError, RuntimeError):
            raise StartupError(
                "--http-listen needs a temporary folder with a short path. Set TMPDIR."
            ) from None

    async def run(self) -> None:
        """Replaces a gateway that is killed. Returns if one gives up, as the next would too."""
        # Those are for a gateway whose server is elsewhere.
        remote = "PAGEWARDEN_GATEWAY_SERVER_"
        variables = {name: v for name, v in os.environ.items() if not name.startswith(remote)}
        while True:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "pagewarden_gateway", *self._flags()),
                stdin=asyncio.subprocess.PIPE,  # it stops when this closes, even if we are killed
                pass_fds=[self._listener.fileno()],
                env=variables,
                process_group=0,  # Ctrl-C is for the server
            )
            if (status := await self._process.wait()) >= 0:
                log.error("giving_up", cause=f"the gateway ended with status {status}")
                return
            log.warning("gateway_lost", signal=-status)
            await asyncio.sleep(_RESTART_SECONDS)

    def reload(self) -> None:
        if self._process and self._settings.tls_cert:
            with contextlib.suppress(ProcessLookupError):
                self._process.send_signal(signal.SIGHUP)

    async def stop(self) -> None:
        if (process := self._process) and process.stdin:
            process.stdin.close()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), _STOP_SECONDS)
            if process.returncode is None:
                process.kill()
                await process.wait()
        self._listener.close()
        self._folder.cleanup()

    def _flags(self) -> list[str]:
        shared = (
            "tls_cert",
            "tls_key",
            "tls_client_ca",
            "stall_timeout",
            "log_level",
            "log_format",
        )
        flags = {name: getattr(self._settings, name) for name in shared} | {
            "server": self._target,
            "inherited_socket": self._listener.fileno(),
            "drain_timeout": _DRAIN_SECONDS,
        }
        return [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value]
