"""The one guard around every RPC. Left alone, grpc.aio sends an exception's class and text."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import grpc
import structlog
from google.protobuf.message import DecodeError
from opentelemetry import trace

from pagewarden_service import errors, limits
from pagewarden_service.access.directory import Caller, Directory, current_caller
from pagewarden_service.access.reloading import Reloadable
from pagewarden_service.errors import ApiError
from pagewarden_service.rpc.inbox import Inbox
from pagewarden_service.rpc.load_report import LoadReport
from pagewarden_service.rpc.outbox import Outbox
from pagewarden_service.rpc.pacing import RefusalPacer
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
    open_by_tenant: Counter[str] = field(default_factory=Counter)

    @property
    def is_ours(self) -> bool:
        """As against health and reflection."""
        return self.name.startswith("pagewarden.")

    @property
    def is_health(self) -> bool:
        return self.name.startswith("grpc.health.v1.Health/")

    @property
    def runs_the_model(self) -> bool:
        return self.name.endswith(("/Generate", "/Score"))

    def is_full(self, most: int, tenant: str) -> bool:
        """Some calls are kept for the tenants that did not fill it."""
        has_few = self.is_ours and self.open_by_tenant[tenant] <= limits.FEW_CALLS
        return self.open_calls > most + (limits.CALLS_KEPT_FOR_OTHERS if has_few else 0)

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
        directory: Reloadable[Directory],
        load: LoadReport,
        settings: Settings,
        tracer: trace.Tracer,
        metrics: Metrics,
    ) -> None:
        self._replica_id = replica_id
        self._directory = directory
        self._load = load
        self._settings = settings
        self._tracer = tracer
        self._metrics = metrics
        self._inbox = Inbox(limits.MAX_UPLOADS)
        # Probes do not wait for other calls, and callers with no key cannot hold those up.
        self._health_inbox = Inbox(limits.MAX_HEALTH_UPLOADS)
        self._outbox = Outbox(settings.stall_timeout)
        self._pacer = RefusalPacer()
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
            metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
            caller = self._directory.value.caller(metadata.get("authorization", ""))
            tenant = caller.tenant if caller else ""
            rpc.open_calls += 1
            rpc.open_by_tenant[tenant] += 1
            try:
                if error := await self._serve(rpc, context, metadata, caller):
                    await self._refuse(rpc, context, error, tenant)
                elif rpc.runs_the_model:
                    self._pacer.note_answer(tenant)
                    context.set_trailing_metadata((self._load.trailer(),))
            finally:
                rpc.open_calls -= 1
                rpc.open_by_tenant[tenant] -= 1

        return grpc.stream_stream_rpc_method_handler(guarded)

    async def _serve(
        self, rpc: _Rpc, context: _Context, metadata: dict[str, Any], caller: Caller | None
    ) -> ApiError | None:
        began = time.monotonic()
        # Probes and reflection would drown the traces that matter.
        tracer = self._tracer if rpc.is_ours else trace.NoOpTracer()
        with spans.rpc_span(tracer, rpc.name, metadata, context.time_remaining()) as span:
            outcome = "closed"
            try:
                _let_in(rpc, caller)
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
        if rpc.is_full(most, current_caller.get().tenant):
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

    async def _refuse(self, rpc: _Rpc, context: _Context, error: ApiError, tenant: str) -> None:
        if rpc.runs_the_model or error.reason in ("INTERNAL", "UNAUTHENTICATED"):
            self._metrics.count_error(error, tenant)
        may_be_held = rpc.runs_the_model and rpc.open_calls <= self._settings.most_calls
        if error.reason == "CACHE_BUSY" and may_be_held:
            await self._hold_back(context, error, tenant)
        is_told = rpc.runs_the_model and error.reason != "UNAUTHENTICATED"
        load = (self._load.trailer(),) if is_told else ()
        context.set_code(error.code)
        context.set_details(error.message)
        context.set_trailing_metadata((*error.trailers(self._replica_id), *load))
        if error.reason == "SLOW_CONSUMER":
            await self._outbox.end_stalled(context)

    async def _hold_back(self, context: _Context, refusal: ApiError, tenant: str) -> None:
        """The caller keeps time to try elsewhere, and the hold counts toward its retry delay."""
        time_left = context.time_remaining()
        most = math.inf if time_left is None else time_left / 4
        if (hold := min(self._pacer.hold(tenant), most)) > 0:
            await asyncio.sleep(hold)
            refusal.retry_delay = max((refusal.retry_delay or 0) - hold, errors.MIN_RETRY_DELAY)


def _let_in(rpc: _Rpc, caller: Caller | None) -> None:
    if rpc.is_health:
        return
    if caller is None:
        log.warning("unauthenticated", method=rpc.name)
        raise errors.unauthenticated()
    if caller.tenant:
        current_caller.set(caller)
        structlog.contextvars.bind_contextvars(tenant=caller.tenant)
        trace.get_current_span().set_attribute("pagewarden.tenant", caller.tenant)
