"""The RPCs of InferenceService."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

import structlog

from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceServicer
from pagewarden_engine.errors import DrainingError
from pagewarden_service import errors
from pagewarden_service.call import Call, Runtime
from pagewarden_service.checks import Checks, is_request_id
from pagewarden_service.errors import ApiError
from pagewarden_service.incidents import to_api_error
from pagewarden_service.outcome import log_outcome
from pagewarden_service.reports import cache_stats, model_info
from pagewarden_service.settings import Settings
from pagewarden_service.validation import validate


class InferenceServicer(InferenceServiceServicer):
    def __init__(self, settings: Settings, replica_id: str) -> None:
        self.runtime: Runtime | None = None
        self.draining = False
        self._settings = settings
        self._replica_id = replica_id
        self._live: dict[str, Call] = {}  # by request id, until the request is settled
        self._streaming: set[Call] = set()  # until its stream ends, which may be later
        self._no_streams = asyncio.Event()

    async def Generate(
        self, request: pb.GenerateRequest, context: object
    ) -> AsyncIterator[pb.GenerateResponse]:
        started = time.monotonic()
        request_id = request.request_id if is_request_id(request.request_id) else uuid.uuid4().hex
        structlog.contextvars.bind_contextvars(request_id=request_id)
        call: Call | None = None
        ending: ApiError | str = "closed"
        try:
            call = self._open(request_id, request)
            async with aclosing(call.responses()) as responses:
                async for response in responses:
                    yield response
            ending = "finished"
        except Exception as exception:
            ending = to_api_error(exception)
            raise ending from None
        finally:
            log_outcome(request_id, call, ending, time.monotonic() - started)
            if call:
                self._close(call)

    async def Cancel(self, request: pb.CancelRequest, context: object) -> pb.CancelResponse:
        check = Checks()
        check.request_id(request.request_id)
        check.finish(request)
        call = self._live.get(request.request_id)
        released = await call.cancel() if call else 0
        return pb.CancelResponse(
            found=call is not None, released_pages=released, replica_id=self._replica_id
        )

    async def CacheStats(
        self, request: pb.CacheStatsRequest, context: object
    ) -> pb.CacheStatsResponse:
        Checks().finish(request)
        return cache_stats(self._loaded().engine, self._replica_id)

    async def ModelInfo(
        self, request: pb.ModelInfoRequest, context: object
    ) -> pb.ModelInfoResponse:
        Checks().finish(request)
        return model_info(self._loaded(), self._settings)

    def begin_draining(self) -> None:
        """Refuses new requests, and those that have not been admitted."""
        self.draining = True
        for call in list(self._streaming):
            if call.request is None:
                call.abort(errors.draining())
        if self.runtime:
            self.runtime.engine.refuse_queued(DrainingError())

    async def drained(self) -> None:
        while self._streaming:
            self._no_streams.clear()
            await self._no_streams.wait()

    def abort_streams(self, error: ApiError) -> None:
        for call in list(self._streaming):
            call.abort(error)

    def _loaded(self) -> Runtime:
        if self.runtime is None:
            raise errors.draining() if self.draining else errors.starting()
        return self.runtime

    def _open(self, request_id: str, request: pb.GenerateRequest) -> Call:
        if self.draining:
            raise errors.draining()
        runtime = self._loaded()
        valid = validate(request, runtime.model, runtime.engine.scheduler.config.max_running)
        if request_id in self._live:
            raise errors.duplicate_request_id()
        call = Call(request_id, valid, runtime, self._replica_id, partial(self._forget, request_id))
        self._live[request_id] = call
        self._streaming.add(call)
        return call

    def _forget(self, request_id: str) -> None:
        del self._live[request_id]

    def _close(self, call: Call) -> None:
        self._streaming.remove(call)
        if not self._streaming:
            self._no_streams.set()
        call.close()
