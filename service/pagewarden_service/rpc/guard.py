"""The one guard around every RPC. Left alone, grpc.aio sends an exception's class and text."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import grpc
import structlog
from google.protobuf.message import DecodeError
from opentelemetry import trace

from pagewarden_service import errors, limits
from pagewarden_service.errors import ApiError
from pagewarden_service.rpc.access import ApiKeys, current_tenant
from pagewarden_service.rpc.inbox import Inbox
from pagewarden_service.rpc.outbox import Outbox
from pagewarden_service.settings import Settings
from pagewarden_service.streaming.sender import Sender
from pagewarden_service.telemetry import spans
from pagewarden_service.telemetry.incidents import to_api_error
from pagewarden_service.telemetry.metrics import Metrics

log = structlog.get_logger()

_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


@dataclass(slots=True)
class _Rpc:
    name: str
    handler: Any
    open_calls: int = 0

    @property
    def is_ours(self) -> bool:
        """As against health and reflection."""
        return self.name.startswith("pagewarden.")

    @property
    def is_health(self) -> bool:
        return self.name.startswith("grpc.health.v1.Health/")

    def parse(self, data: bytes | None) -> Any:
        if data is None:
            raise _NoRequestError
        rule = "is not a valid protobuf message of this RPC's request type"
        if not self.is_ours and len(data) > limits.MAX_PROBE_BYTES:  # kept, or sent back
            rule = f"has {len(data)} bytes, and the limit is {limits.MAX_PROBE_BYTES}"
        else:
            try:
                return self.handler.request_deserializer(data)
            except DecodeError:
                pass
        raise errors.invalid_request(errors.Violation("request", rule))

    async def parse_each(self, context: _Context) -> AsyncIterator[Any]:
        while isinstance(data := await context.read(), bytes):
            yield self.parse(data)


class _NoRequestError(Exception):
    """The client cancelled first, or gRPC has refused the request for its size, or none came."""


class Guard(grpc.aio.ServerInterceptor):
    def __init__(
        self,
        replica_id: str,
        keys: ApiKeys | None,
        settings: Settings,
        tracer: trace.Tracer,
        metrics: Metrics,
    ) -> None:
        self._replica_id = replica_id
        self._keys = keys
        self._settings = settings
        self._tracer = tracer
        self._metrics = metrics
        self._inbox = Inbox(limits.MAX_UPLOADS)
        # Probes do not wait for other calls, and callers with no key cannot hold those up.
        self._health_inbox = Inbox(limits.MAX_HEALTH_UPLOADS)
        self._outbox = Outbox(settings.stall_timeout)
        self._guarded: dict[str, _Handler] = {}

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable["_Handler | None"]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> "_Handler | None":
        method = handler_call_details.method
        if method not in self._guarded:
            handler = await continuation(handler_call_details)
            if handler is None:
                return None
            self._guarded[method] = self._wrap(_Rpc(method.lstrip("/"), handler))
        return self._guarded[method]

    def _wrap(self, rpc: _Rpc) -> _Handler:
        """Every RPC is a stream of bytes to gRPC, so that the guard reads and writes."""

        async def guarded(_: object, context: _Context) -> None:
            rpc.open_calls += 1
            try:
                if error := await self._serve(rpc, context):
                    await self._refuse(rpc, context, error)
            finally:
                rpc.open_calls -= 1

        return grpc.stream_stream_rpc_method_handler(guarded)

    async def _serve(self, rpc: _Rpc, context: _Context) -> ApiError | None:
        metadata, began = dict(context.invocation_metadata() or ()), time.monotonic()
        # Probes and reflection would drown the traces that matter.
        tracer = self._tracer if rpc.is_ours else trace.NoOpTracer()
        with spans.rpc_span(tracer, rpc.name, metadata, context.time_remaining()) as span:
            outcome = "closed"
            try:
                self._authenticate(rpc, metadata)
                if await self._exchange(rpc, context):
                    outcome = "finished"
                    spans.set_status(span, None)
            except grpc.aio.AbortError:
                outcome = "aborted"
                raise
            except _NoRequestError:
                context.set_code(grpc.StatusCode.INVALID_ARGUMENT)
                context.set_details("The call had no request.")
            except Exception as exception:
                error = to_api_error(exception)
                errors.release_frames(exception)
                outcome = error.reason
                spans.set_status(span, error)
                return error
            finally:
                seconds = round(time.monotonic() - began, 3)
                log.debug("rpc", method=rpc.name, outcome=outcome, seconds=seconds)
        return None

    async def _exchange(self, rpc: _Rpc, context: _Context) -> bool:
        """False if the client went away. No name here holds the request, which may be large."""
        handler, inbox = rpc.handler, self._health_inbox if rpc.is_health else self._inbox
        most = limits.MAX_REFLECTIONS if handler.request_streaming else self._settings.most_calls
        if rpc.open_calls > most:
            raise errors.too_many_calls()
        encode = handler.response_serializer
        if handler.request_streaming:
            responses = handler.stream_stream(rpc.parse_each(context), context)
        elif handler.response_streaming:
            responses = handler.unary_stream(rpc.parse(await inbox.take(context)), context)
        else:
            reply = encode(await handler.unary_unary(rpc.parse(await inbox.take(context)), context))
            return await self._outbox.reply(context, reply)
        return await Sender(context, self._settings.stall_timeout).send_all(responses, encode)

    async def _refuse(self, rpc: _Rpc, context: _Context, error: ApiError) -> None:
        runs_the_model = rpc.name.endswith(("/Generate", "/Score"))
        if runs_the_model or error.reason in ("INTERNAL", "UNAUTHENTICATED"):
            self._metrics.count_error(error)
        context.set_code(error.code)
        context.set_details(error.message)
        context.set_trailing_metadata(error.trailers(self._replica_id))
        if error.reason == "SLOW_CONSUMER":
            await self._outbox.end_stalled(context)

    def _authenticate(self, rpc: _Rpc, metadata: dict[str, Any]) -> None:
        if self._keys is None or rpc.is_health:
            return
        tenant = self._keys.tenant(metadata.get("authorization", ""))
        if tenant is None:
            log.warning("unauthenticated", method=rpc.name)
            raise errors.unauthenticated()
        current_tenant.set(tenant)
        structlog.contextvars.bind_contextvars(tenant=tenant)
        trace.get_current_span().set_attribute("pagewarden.tenant", tenant)
