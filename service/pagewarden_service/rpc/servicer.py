"""The RPCs of InferenceService.

Each lets go of its message before it waits: a parsed one can take far more than what it says.
"""

import asyncio
import math
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

import structlog
from opentelemetry import trace

from pagewarden.v1 import inference_pb2 as pb
from pagewarden.v1.inference_pb2_grpc import InferenceServiceServicer
from pagewarden_engine.errors import DrainingError
from pagewarden_service import errors
from pagewarden_service.access.directory import Directory, current_caller
from pagewarden_service.access.reloading import Reloadable
from pagewarden_service.errors import ApiError
from pagewarden_service.intake.checks import Checks, is_request_id
from pagewarden_service.intake.validation import (
    ValidRequest,
    validate,
    validate_detokenize,
    validate_score,
    validate_tokenize,
)
from pagewarden_service.rpc.live import LiveRequests, tenant_named
from pagewarden_service.rpc.load_report import LoadReport
from pagewarden_service.rpc.reports import cache_stats, model_info, quote
from pagewarden_service.settings import Settings
from pagewarden_service.streaming.backlog import Backlog
from pagewarden_service.streaming.call import Call, Runtime
from pagewarden_service.streaming.outcome import Outcome, log_outcome
from pagewarden_service.telemetry.incidents import to_api_error
from pagewarden_service.telemetry.metrics import Metrics
from pagewarden_service.telemetry.spans import record_generation

log = structlog.get_logger()


class InferenceServicer(InferenceServiceServicer):
    def __init__(
        self,
        settings: Settings,
        replica_id: str,
        directory: Reloadable[Directory],
        tracer: trace.Tracer,
        metrics: Metrics,
    ) -> None:
        self.runtime: Runtime | None = None
        self.draining = False
        self.load = LoadReport()
        self._settings = settings
        self._directory = directory
        self._replica_id = replica_id
        self._tracer = tracer
        self._metrics = metrics
        self._live = LiveRequests(replica_id)
        self._streaming: set[Call] = set()  # until its stream ends, which may be later
        self._no_streams = asyncio.Event()
        self._backlog = Backlog(settings.stall_timeout)

    async def Generate(
        self, request: pb.GenerateRequest, context: Any
    ) -> AsyncIterator[pb.GenerateResponse]:
        started = time.monotonic()
        deadline = _deadline(context, started)
        request_id = request.request_id if is_request_id(request.request_id) else uuid.uuid4().hex
        structlog.contextvars.bind_contextvars(request_id=request_id)
        call: Call | None = None
        ending: ApiError | str = "closed"
        try:
            call = self._open(request_id, self._validate(request))
            del request
            async with aclosing(call.responses(deadline)) as responses:
                async for response in responses:
                    yield response
            ending = "finished"
        except Exception as exception:
            ending = to_api_error(exception)
            raise ending from None
        finally:
            self._conclude(request_id, call, ending, started, is_score=False)

    async def Score(self, request: pb.ScoreRequest, context: Any) -> pb.ScoreResponse:
        started, request_id = time.monotonic(), uuid.uuid4().hex
        structlog.contextvars.bind_contextvars(request_id=request_id)
        call: Call | None = None
        ending: ApiError | str = "closed"
        try:
            model, max_running = self._accepting().model, self._loaded().engine.ready.max_running
            call = self._open(request_id, validate_score(request, model, max_running, _tenant()))
            del request
            response = await call.scores(_deadline(context, started))
            ending = "finished"
        except Exception as exception:
            ending = to_api_error(exception)
            raise ending from None
        finally:
            self._conclude(request_id, call, ending, started, is_score=True)
        return response

    async def Cancel(self, request: pb.CancelRequest, context: object) -> pb.CancelResponse:
        check = Checks()
        check.request_id(request.request_id)
        tenant = tenant_named(check, request.tenant, current_caller.get())
        check.finish(request)
        trace.get_current_span().set_attribute("pagewarden.request_id", request.request_id)
        call = self._live.find(tenant, request.request_id)
        del request
        if call and tenant != _tenant():
            log.info("cancelled_by_operator", request_id=call.request_id, owner=tenant, always=True)
        released = await call.cancel() if call else 0
        return pb.CancelResponse(
            found=call is not None, released_pages=released, replica_id=self._replica_id
        )

    async def ListRequests(
        self, request: pb.ListRequestsRequest, context: object
    ) -> pb.ListRequestsResponse:
        return self._live.list(request, current_caller.get())

    async def Quote(self, request: pb.QuoteRequest, context: object) -> pb.QuoteResponse:
        # The inner request comes first, so that its errors are Generate's own.
        valid, runtime = self._validate(request.request), self._loaded()
        Checks().finish(request)
        del request
        job = await runtime.preparer.prepare(valid, will_run=False)
        return quote(runtime.engine, job.spec, self._replica_id)

    async def Tokenize(self, request: pb.TokenizeRequest, context: object) -> pb.TokenizeResponse:
        preparer, prompt = self._loaded().preparer, validate_tokenize(request)
        del request
        return await preparer.tokenize(prompt, _tenant())

    async def Detokenize(
        self, request: pb.DetokenizeRequest, context: object
    ) -> pb.DetokenizeResponse:
        preparer, ids, spell = self._loaded().preparer, validate_detokenize(request), request.spell
        del request
        return await preparer.detokenize(ids, _tenant(), spell=spell)

    async def CacheStats(
        self, request: pb.CacheStatsRequest, context: object
    ) -> pb.CacheStatsResponse:
        Checks().finish(request)
        caller, tenants = current_caller.get(), self._directory.value.terms
        visible = tenants if caller.is_operator else tenants.keys() & {caller.tenant}
        return cache_stats(self._loaded().engine, visible, self._replica_id)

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

    def _accepting(self) -> Runtime:
        if self.draining:
            raise errors.draining()
        return self._loaded()

    def _validate(self, request: pb.GenerateRequest) -> ValidRequest:
        runtime = self._accepting()
        max_running = runtime.engine.ready.max_running
        return validate(request, runtime.model, max_running, _tenant())

    def _open(self, request_id: str, valid: ValidRequest) -> Call:
        if self._live.find(valid.tenant, request_id):
            raise errors.duplicate_request_id()
        self._backlog.shed(self._streaming)
        call = Call(request_id, valid, self._loaded(), self._replica_id, self._live.remove)
        self._live.add(call)
        self._streaming.add(call)
        return call

    def _conclude(
        self,
        request_id: str,
        call: Call | None,
        ending: ApiError | str,
        started: float,
        *,
        is_score: bool,
    ) -> None:
        if call:
            self._close(call)
        model = self.runtime.model.name if self.runtime else None
        outcome = Outcome(request_id, model, call, ending, started, time.monotonic(), is_score)
        log_outcome(outcome)
        self._metrics.record(outcome, _tenant())
        if self.runtime:
            pool = self.runtime.engine.ready
            self.load.note(outcome, pool.total_pages, pool.max_running)
        record_generation(self._tracer, outcome)

    def _close(self, call: Call) -> None:
        self._streaming.remove(call)
        if not self._streaming:
            self._no_streams.set()
        call.close()


def _tenant() -> str:
    return current_caller.get().tenant


def _deadline(context: Any, started: float) -> float:
    time_left: float | None = context.time_remaining()
    return math.inf if time_left is None else started + time_left
