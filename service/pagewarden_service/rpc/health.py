"""grpc.health.v1.

grpcio's own servicer writes to each watcher under a shared lock, so one watcher that stops reading
would hold up every change of status.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1 import health_pb2
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

LIVENESS = "liveness"


class Health:
    """The names "" and the service's own mean readiness. "liveness" is on while we can answer."""

    def __init__(self, service_name: str) -> None:
        self.ready = False
        self._ending = False
        self._readiness_names = ("", service_name)
        self._changed = asyncio.Event()

    def set_ready(self, ready: bool) -> None:
        self.ready = ready
        self._changed.set()
        self._changed = asyncio.Event()

    def end_watches(self) -> None:
        """Every balancing client has one open, which would hold up the server's stop."""
        self._ending = True
        self.set_ready(False)

    async def Check(
        self, request: HealthCheckRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> HealthCheckResponse:
        response = self._status(request.service)
        if response.status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "There is no service of this name.")
        return response

    async def List(self, request: object, context: object) -> object:
        # Only newer releases of grpcio-health-checking have this RPC and its messages.
        names = (*self._readiness_names, LIVENESS)
        return health_pb2.HealthListResponse(statuses={name: self._status(name) for name in names})

    async def Watch(
        self, request: HealthCheckRequest, context: object
    ) -> AsyncIterator[HealthCheckResponse]:
        last = None
        while True:
            changed = self._changed
            if (response := self._status(request.service)) != last:
                yield (last := response)
            if self._ending:
                return
            await changed.wait()

    def _status(self, name: str) -> HealthCheckResponse:
        if name != LIVENESS and name not in self._readiness_names:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        serving = self.ready or name == LIVENESS
        return HealthCheckResponse(status="SERVING" if serving else "NOT_SERVING")
