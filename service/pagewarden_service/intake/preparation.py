"""Makes a valid request into a job for the engine: tokenizes its prompts and sets its budget."""

import sys
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_engine.api import Ready, RequestSpec
from pagewarden_service import errors
from pagewarden_service.constraints.compiler import Constraint, ConstraintCompiler, Reply
from pagewarden_service.errors import Violation
from pagewarden_service.intake.chat_checks import check_for_template
from pagewarden_service.intake.checks import Checks
from pagewarden_service.intake.lanes import Lanes
from pagewarden_service.intake.replies import closing_for, grammar_for, lay_out
from pagewarden_service.intake.served_model import ServedModel
from pagewarden_service.intake.truncation import count_turns, drop_oldest_turns, keep_end
from pagewarden_service.intake.validation import Prompt, ValidRequest, check_token_ids
from pagewarden_service.settings import Settings
from pagewarden_service.text.chat_template import ChatRejectedError
from pagewarden_service.text.conversation import Conversation
from pagewarden_service.text.formats.layout import Layout
from pagewarden_service.text.stream import StopStrings

_T = TypeVar("_T")
_SPARE_PLACES = 64  # for Quote, Tokenize and Detokenize


@dataclass(frozen=True, slots=True)
class Job:
    spec: RequestSpec
    length_limit: pb.LengthLimit.ValueType  # what set the budget
    stops: StopStrings
    truncated_tokens: int
    layout: Layout | None  # None if the whole reply is text


class Preparer:
    def __init__(self, model: ServedModel, settings: Settings, pool: Ready) -> None:
        self._model = model
        self._settings = settings
        self._pool = pool
        self._constraints = ConstraintCompiler(model.vocabulary)
        # A burst that the scheduler could take whole is never refused here.
        self._lanes = Lanes(pool.max_running + settings.max_queue + _SPARE_PLACES)

    async def prepare(self, request: ValidRequest) -> Job:
        wait = request.max_queue_time
        wait = self._settings.max_queue_time if wait is None else wait
        constraint = request.constraint
        text_size = sum(prompt.size for prompt in request.prompts)
        constraint_size = sum(map(sys.getsizeof, constraint.sources)) if constraint else 0
        held = text_size + constraint_size + request.options_size
        lane = self._lanes.for_text(text_size)
        job = await lane.run(lambda: self._prepare(request, wait), text_size, held, wait)
        wanted: Constraint | Reply | None = constraint
        closing, layout = None, job.layout
        if request.reply and layout:
            wanted = grammar_for(request.reply, layout, constraint)
            closing = closing_for(request.reply, layout)
        if wanted is None:
            return job
        size = sum(map(sys.getsizeof, wanted.sources))
        compiled = await self._lanes.constraints.run(
            partial(self._constraints.compile, wanted), size, held - constraint_size + size, wait
        )
        if layout:
            json_starts = dict(zip(layout.calling.allowed, compiled.json_starts, strict=False))
            layout = replace(layout, json_starts=json_starts)
        sampling = replace(job.spec.sampling, grammar=compiled.grammar, closing=closing)
        return replace(job, spec=replace(job.spec, sampling=sampling), layout=layout)

    async def tokenize(self, prompt: Prompt) -> pb.TokenizeResponse:
        return await self._convert(
            lambda: pb.TokenizeResponse(token_ids=self._tokenize(prompt)), prompt.size
        )

    async def detokenize(self, ids: Sequence[int]) -> pb.DetokenizeResponse:
        def decode() -> pb.DetokenizeResponse:
            check = Checks()
            check_token_ids(check, ids, "token_ids", self._model)
            check.raise_found()
            return pb.DetokenizeResponse(text=self._model.codec.decode(ids))

        return await self._convert(decode, 4 * len(ids))

    async def _convert(self, work: Callable[[], _T], size: int) -> _T:
        return await self._lanes.for_text(size).run(work, size, size, self._settings.max_queue_time)

    def _prepare(self, request: ValidRequest, max_queue_time: float) -> Job:
        fitted = [self._token_ids(prompt, request) for prompt in request.prompts]
        prompts = tuple(ids for ids, _ in fitted)
        budget, length_limit = self._budget(request, [len(prompt) for prompt in prompts])
        spec = RequestSpec(
            prompts=prompts,
            budget=budget,
            choices=request.choices,
            uncut_lengths=tuple(len(ids) + dropped for ids, dropped in fitted),
            sampling=request.sampling,
            prompt_logprobs=request.prompt_logprobs,
            cache_scope=request.cache_scope,
            max_queue_time=max_queue_time,
            priority=request.priority,
            has_stop_strings=bool(request.stop),
        )
        layout = None
        if request.reply:
            is_constrained = request.constraint is not None
            layout = lay_out(
                request.reply, prompts[0], self._model.formats, is_constrained=is_constrained
            )
        return Job(spec, length_limit, StopStrings(request.stop), fitted[0][1], layout)

    def _token_ids(self, prompt: Prompt, request: ValidRequest) -> tuple[Sequence[int], int]:
        """The ids to compute, and how many were dropped to make them fit."""
        ids = whole = self._tokenize(prompt)
        room = self._room_for_prompt(len(whole), request)
        if len(ids) > room and request.truncation == pb.TRUNCATION_KEEP_END:
            ids = keep_end(ids, room, self._model.codec.bos_id)
        elif len(ids) > room and request.truncation:
            chat = prompt.chat
            assert chat
            ids = drop_oldest_turns(
                chat.messages,
                room,
                lambda kept: self._encode_chat(replace(chat, messages=kept), prompt.path),
            )
        # A last turn may be longer than `room`. It then has a shorter answer, like any prompt.
        if len(ids) >= self._model.context_window:
            raise self._too_long(len(ids), prompt, request)
        check = Checks()
        check.that(ids, prompt.path, "must come to at least one token")
        check_token_ids(check, whole, prompt.path, self._model)
        check.raise_found()
        return array("i", ids), len(whole) - len(ids)

    def _room_for_prompt(self, length: int, request: ValidRequest) -> int:
        """The length that truncation cuts a prompt to."""
        window = self._model.context_window
        if request.max_tokens:
            return window - request.max_tokens
        least = min(request.sampling.min_tokens, window - 2)
        answer = max(min(self._settings.default_max_tokens, window // 2), least)
        # The caller asked for no length, so nothing is lost while a fair answer still fits.
        return length if window - length >= max(answer // 4, least, 1) else window - answer

    def _too_long(self, length: int, prompt: Prompt, request: ValidRequest) -> errors.ApiError:
        what = "The prompt" if prompt is request.prompts[0] else "The negative prompt"
        remedy = "or split the text into parts"
        if request.truncation:
            what += ", cut to its system message and last turn,"
        elif not prompt.chat:
            remedy = "split the text into parts, or set truncation to TRUNCATION_KEEP_END"
        elif count_turns(prompt.chat.messages) > 1 and request.has_only_chats:
            # KEEP_END would cut off its system message, and cut through the template's markers.
            remedy = "or set truncation to TRUNCATION_DROP_OLDEST_TURNS"
        return errors.prompt_too_long(length, self._model.context_window, what=what, remedy=remedy)

    def _tokenize(self, prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt.content, array):
            return prompt.content
        if isinstance(prompt.content, str):
            return self._model.codec.encode_prompt(prompt.content)
        if (template := self._model.codec.template) is None:
            raise errors.no_chat_template()
        if prompt.content.tools and not self._model.formats.tools:
            raise errors.tools_not_supported()
        check_for_template(prompt.content, template, prompt.path)
        return self._encode_chat(prompt.content, prompt.path)

    def _encode_chat(self, chat: Conversation, path: str) -> Sequence[int]:
        try:
            return self._model.codec.encode_chat(chat)
        except ChatRejectedError as error:
            rule = errors.clip(f"was refused by the model's chat template: {error.reason}")
            raise errors.invalid_request(Violation(path, rule)) from None

    def _budget(
        self, request: ValidRequest, lengths: list[int]
    ) -> tuple[int, pb.LengthLimit.ValueType]:
        budget = request.max_tokens or self._settings.default_max_tokens
        limit = pb.LENGTH_LIMIT_MAX_TOKENS
        if (room := self._model.context_window - max(lengths)) < budget:
            budget, limit = room, pb.LENGTH_LIMIT_CONTEXT_WINDOW
        if request.max_tokens is None:
            cache, total = self._pool.cache, self._pool.total_pages
            fits = cache.largest_budget(lengths, request.choices, budget, total)
            # If too little fits, the scheduler refuses the least that the request could need.
            lowered = max(fits, request.sampling.min_tokens, 1)
            if lowered < budget:
                budget, limit = lowered, pb.LENGTH_LIMIT_CACHE_CAPACITY
        if request.sampling.min_tokens > budget:
            rule = f"must be at most {budget}, which is all that this request may generate"
            raise errors.invalid_request(Violation("min_tokens", rule))
        return budget, limit
