"""The one guard around every RPC. Left alone, grpc.aio sends an exception's class and text."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import grpc
import structlog
from google.protobuf.message import DecodeError
from opentelemetry import trace

from pagewarden_service import errors
from pagewarden_service.rpc.access import ApiKeys, current_tenant
from pagewarden_service.streaming.sender import Sender
from pagewarden_service.telemetry import spans
from pagewarden_service.telemetry.incidents import to_api_error
from pagewarden_service.telemetry.metrics import Metrics

log = structlog.get_logger()

_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_KINDS: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


@dataclass
class Guard(grpc.aio.ServerInterceptor):
    replica_id: str
    keys: ApiKeys | None
    stall_timeout: float
    tracer: trace.Tracer
    metrics: Metrics
    _guarded: dict[str, _Handler] = field(default_factory=dict, init=False)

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
            self._guarded[method] = self._wrap(method.lstrip("/"), handler)
        return self._guarded[method]

    def _wrap(self, method: str, handler: Any) -> _Handler:
        """The result takes and gives bytes, so that parsing and encoding are guarded too."""
        kind, make_handler = _KINDS[handler.request_streaming, handler.response_streaming]
        behaviour, encode = getattr(handler, kind), handler.response_serializer
        # Probes and reflection would drown the traces that matter.
        tracer = self.tracer if method.startswith("pagewarden.") else trace.NoOpTracer()

        async def guarded(data: Any, context: _Context) -> Any:
            metadata = dict(context.invocation_metadata() or ())
            with spans.rpc_span(tracer, method, metadata) as span:
                try:
                    self._authenticate(method, metadata)
                    result = behaviour(_parse(handler, data), context)
                    if inspect.isasyncgen(result):
                        if await Sender(context, self.stall_timeout).send_all(result, encode):
                            spans.set_status(span, None)
                        return None
                    reply = encode(await result)
                    spans.set_status(span, None)
                    return reply
                except grpc.aio.AbortError:
                    raise
                except Exception as exception:
                    error = to_api_error(exception)
                    spans.set_status(span, error)
            if method.endswith("/Generate") or error.reason in ("INTERNAL", "UNAUTHENTICATED"):
                self.metrics.count_error(error)
            return await context.abort(error.code, error.message, error.trailers(self.replica_id))

        guarded_handler: _Handler = make_handler(guarded)
        return guarded_handler

    def _authenticate(self, method: str, metadata: dict[str, Any]) -> None:
        if self.keys is None or method.startswith("grpc.health.v1.Health/"):
            return
        tenant = self.keys.tenant(metadata.get("authorization", ""))
        if tenant is None:
            log.warning("unauthenticated", method=method)
            raise errors.unauthenticated()
        current_tenant.set(tenant)
        structlog.contextvars.bind_contextvars(tenant=tenant)
        trace.get_current_span().set_attribute("pagewarden.tenant", tenant)


def _parse(handler: Any, data: Any) -> Any:
    def parse_one(message: bytes) -> Any:
        try:
            return handler.request_deserializer(message)
        except DecodeError:
            rule = "is not a valid protobuf message of this RPC's request type"
            raise errors.invalid_request(errors.Violation("request", rule)) from None

    async def parse_each() -> AsyncIterator[Any]:
        async for message in data:
            yield parse_one(message)

    return parse_each() if handler.request_streaming else parse_one(data)
