"""The one guard around every RPC. Left alone, grpc.aio sends an exception's class and text."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any, TypeAlias

import grpc
from google.protobuf.message import DecodeError

from pagewarden_service.errors import Violation, invalid_request
from pagewarden_service.incidents import to_api_error

_Handler: TypeAlias = "grpc.RpcMethodHandler[Any, Any]"
_Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"

_KINDS: dict[tuple[bool, bool], tuple[str, Callable[..., Any]]] = {
    (False, False): ("unary_unary", grpc.unary_unary_rpc_method_handler),
    (False, True): ("unary_stream", grpc.unary_stream_rpc_method_handler),
    (True, False): ("stream_unary", grpc.stream_unary_rpc_method_handler),
    (True, True): ("stream_stream", grpc.stream_stream_rpc_method_handler),
}


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, replica_id: str) -> None:
        self._replica_id = replica_id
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
            self._guarded[method] = self._wrap(handler)
        return self._guarded[method]

    def _wrap(self, handler: Any) -> _Handler:
        """The result takes and gives bytes, so that parsing and encoding are guarded too."""
        kind, make_handler = _KINDS[handler.request_streaming, handler.response_streaming]
        method, encode = getattr(handler, kind), handler.response_serializer

        def parse(data: bytes) -> Any:
            try:
                return handler.request_deserializer(data)
            except DecodeError:
                rule = "is not a valid protobuf message of this RPC's request type"
                raise invalid_request(Violation("request", rule)) from None

        async def parse_each(stream: AsyncIterator[bytes]) -> AsyncIterator[Any]:
            async for data in stream:
                yield parse(data)

        async def guarded(data: Any, context: _Context) -> Any:
            try:
                request = parse_each(data) if handler.request_streaming else parse(data)
                result = method(request, context)
                if not inspect.isasyncgen(result):
                    return encode(await result)
                async with aclosing(result):
                    async for response in result:
                        if not await _write(context, encode(response)):
                            break
                return None
            except grpc.aio.AbortError:
                raise
            except Exception as exception:
                error = to_api_error(exception)
            return await context.abort(error.code, error.message, error.trailers(self._replica_id))

        guarded_handler: _Handler = make_handler(guarded)
        return guarded_handler


async def _write(context: _Context, data: bytes) -> bool:
    """False if the client has gone, which is nobody's fault."""
    try:
        await context.write(data)
    except grpc.aio.InternalError:
        return False
    return True
