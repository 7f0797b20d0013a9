"""One Generate or Score call, from validation to its last message."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace

import structlog

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_engine.api import Engine, Finish, Request
from pagewarden_service.errors import ApiError, release_frames, request_cancelled
from pagewarden_service.intake.preparation import Job, Preparer
from pagewarden_service.intake.served_model import ServedModel
from pagewarden_service.intake.validation import ValidRequest
from pagewarden_service.streaming.choice_stream import ChoiceStream, prompt_logprob_messages
from pagewarden_service.streaming.scores import score_response

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Runtime:
    """What exists once the model is loaded."""

    model: ServedModel
    preparer: Preparer
    engine: Engine


class Call:
    def __init__(
        self,
        request_id: str,
        valid: ValidRequest,
        runtime: Runtime,
        replica_id: str,
        on_settled: "Callable[[Call], None]",
    ) -> None:
        self.request: Request | None = None  # the engine's, once it is tokenized
        self.streams: list[ChoiceStream] = []
        self.is_chat = valid.prompts[0].chat is not None
        self.request_id, self.tenant = request_id, valid.tenant
        self.adapter = runtime.model.adapters[valid.adapter - 1] if valid.adapter else None
        self.opened_at = time.monotonic()
        # Not `valid` itself, whose prompts may be far longer than what is left of them.
        self._choices, self._seed = valid.choices, valid.sampling.seed
        self._job = asyncio.create_task(runtime.preparer.prepare(valid))
        self._runtime = runtime
        self._replica_id = replica_id
        self._on_settled = on_settled
        self._news = asyncio.Event()
        self._settled = asyncio.Event()  # it holds no pages, and never will again
        self._cancelled = False
        self._error: ApiError | None = None
        self._discarded: ApiError | None = None

    async def responses(self, deadline: float) -> AsyncGenerator[pb.GenerateResponse, None]:
        job = await self._prepare()
        if job is None:
            for index in range(self._choices):
                cancelled = pb.GenerateResponse(
                    index=index, finish_reason=pb.FINISH_REASON_CANCELLED
                )
                yield self._sign(cancelled)
            return

        request = self._submit(job, deadline)
        engine, codec = self._runtime.engine, self._runtime.model.codec
        self.streams = [ChoiceStream(choice, job, codec) for choice in request.choices]
        unfinished, owes_scores = self.streams, job.spec.prompt_logprobs
        while True:
            self._news.clear()
            if owes_scores and request.first_token_at is not None:
                owes_scores = False
                for scores in prompt_logprob_messages(request):
                    yield self._sign(scores)
                    if self._discarded:
                        raise self._discarded
            for stream in unfinished:
                if (response := stream.take()) is None:
                    continue
                if stream.finish_reason:
                    engine.stop_choice(request, stream.choice)
                    unfinished = [each for each in unfinished if each is not stream]
                    if not unfinished:
                        # Whoever has seen the last message can count on the pages being back.
                        await self._settled.wait()
                yield self._sign(response)
                if self._discarded and unfinished:
                    raise self._discarded
            if not unfinished:
                return
            if self._error:
                raise self._error
            if request.error and not any(stream.waiting_tokens for stream in unfinished):
                await self._settled.wait()
                raise request.error
            # Tokens that came during a write wait for the engine's word, which paces all streams.
            if not any(stream.was_cut_short for stream in unfinished):
                await self._news.wait()

    async def scores(self, deadline: float) -> pb.ScoreResponse:
        if (job := await self._prepare()) is None:
            raise request_cancelled()
        request = self._submit(job, deadline)
        await self._settled.wait()
        if error := self._error or request.error:
            raise error
        if any(choice.finish is Finish.CANCELLED for choice in request.choices):
            raise request_cancelled()
        response = score_response(request)
        response.replica_id = self._replica_id
        _add_prompt_usage(response.usage, request)
        return response

    async def cancel(self) -> int:
        """Ends the request as cancelled, and returns the pages that this released."""
        request = self.request
        ends_it = request is not None and not request.is_over
        self.close()
        await self._settled.wait()
        return request.released_pages if request and ends_it else 0

    def close(self) -> None:
        """Stops whatever is still being done for this call."""
        self._cancelled = True
        if self.request is None:
            self._settle()
        elif not self.request.is_over:
            self._runtime.engine.cancel(self.request)

    def abort(self, error: ApiError) -> None:
        """Ends the stream with an error, without a word to the engine, which may be gone."""
        self._error = error
        self._settle()

    def discard(self, error: ApiError) -> None:
        """Frees a settled request's answer now, though its stream is waiting for the client."""
        assert self.request
        self._discarded = error
        self.request.prompt_logprobs.clear()
        for choice in self.request.choices:
            choice.output.clear()
            choice.logprobs.clear()

    async def _prepare(self) -> Job | None:
        """None if the request was cancelled meanwhile."""
        job = self._job
        job.add_done_callback(lambda _: self._news.set())
        try:
            await self._news.wait()
        except asyncio.CancelledError:
            self._drop_job()
            raise
        if self._error or self._cancelled:
            self._drop_job()
        if self._error:
            raise self._error
        return None if self._cancelled else job.result()

    def _submit(self, job: Job, deadline: float) -> Request:
        spec = replace(job.spec, name=self.request_id)
        self.request = self._runtime.engine.submit(spec, deadline, self._on_change)
        _log_submission(self.request)
        return self.request

    def _drop_job(self) -> None:
        if not self._job.cancel() and not self._job.cancelled():
            release_frames(self._job.exception())

    def _on_change(self) -> None:
        self._news.set()
        if self.request and self.request.is_settled:
            self._settle()

    def _settle(self) -> None:
        if not self._settled.is_set():
            self._settled.set()
            self._news.set()
            self._on_settled(self)

    def _sign(self, response: pb.GenerateResponse) -> pb.GenerateResponse:
        response.request_id = self.request_id
        if response.finish_reason:
            response.seed = self._seed
            response.replica_id = self._replica_id
            response.usage.SetInParent()
            if self.request:
                _add_prompt_usage(response.usage, self.request)
        return response


def _add_prompt_usage(usage: pb.Usage, request: Request) -> None:
    usage.prompt_tokens = len(request.spec.prompts[0])
    usage.cached_tokens = request.cached_tokens
    usage.queue_time.FromNanoseconds(round(request.queue_time * 1e9))


def _log_submission(request: Request) -> None:
    spec = request.spec
    log.debug(
        "queued" if request.admitted_at is None else "admitted",
        prompt_tokens=len(spec.prompts[0]),
        max_tokens=spec.budget,
        sequences=spec.sequences,
        priority=spec.priority,
        constrained=spec.sampling.grammar is not None,
        **(request.verdict._asdict() if request.verdict else {}),
    )
