"""/metrics, /livez and /readyz over plain HTTP, since Kubernetes cannot probe gRPC over TLS."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import TYPE_CHECKING, Any

from pagewarden_engine.errors import StartupError
from pagewarden_service.flag_types import Address

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

MAX_SILENT_CONNECTIONS = 128  # each holds a thread and a descriptor
_PATIENCE = 5.0  # seconds, for the event loop and for a client


class Endpoints(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = socket.SOMAXCONN  # one that overflows it is tried again a second later

    def __init__(
        self, address: Address, registry: "CollectorRegistry", is_ready: Callable[[], bool]
    ) -> None:
        """Starts serving. Called on the event loop whose life it reports."""
        self.registry = registry
        self.is_ready = is_ready
        self.silent: dict[socket.socket, None] = {}  # yet to send a whole request, oldest first
        self._loop = asyncio.get_running_loop()
        self.address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            super().__init__((address.host.strip("[]"), address.port), _Handler)
        except OSError as error:
            raise StartupError(f"--metrics-listen {address}: {error.strerror}.") from None
        self.address = address._replace(port=self.server_address[1])
        # With no poll interval it sleeps until a connection comes, and ends with the process.
        threading.Thread(target=self.serve_forever, args=[None], daemon=True).start()

    def is_alive(self) -> bool:
        """This thread would go on answering if the event loop were stuck, so it asks the loop."""
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        return answered.wait(_PATIENCE)

    def process_request(self, request: Any, client_address: Any) -> None:
        """To make room it drops the oldest, so that idle connections cannot keep a probe out."""
        self.silent[request] = None
        for oldest in list(self.silent)[:-MAX_SILENT_CONNECTIONS]:
            self.silent.pop(oldest, None)
            with contextlib.suppress(OSError):  # it has just closed
                oldest.shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self.silent.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: object, client_address: object) -> None:
        """A client that hangs up is not worth a traceback."""


class _Handler(BaseHTTPRequestHandler):
    server: Endpoints
    timeout = _PATIENCE
    server_version, sys_version = "pagewarden", ""

    def do_GET(self) -> None:
        self.server.silent.pop(self.request, None)
        match self.path.partition("?")[0]:
            case "/metrics":
                from prometheus_client.exposition import choose_encoder  # slow to import

                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._reply(HTTPStatus.OK, encode(self.server.registry), content_type)
            case "/livez":
                self._report(self.server.is_alive())
            case "/readyz":
                self._report(self.server.is_alive() and self.server.is_ready())
            case _:
                self._reply(HTTPStatus.NOT_FOUND, b"Try /metrics, /livez or /readyz.\n")

    def _report(self, healthy: bool) -> None:
        status = HTTPStatus.OK if healthy else HTTPStatus.SERVICE_UNAVAILABLE
        self._reply(status, f"{status.phrase}\n".encode())

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = "text/plain") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Probes would fill the log."""
