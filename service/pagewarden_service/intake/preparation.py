"""Makes a valid request into a job for the engine: tokenizes its prompts and sets its budget."""

import sys
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_engine.api import Engine, RequestSpec
from pagewarden_service import errors, limits
from pagewarden_service.constraints.compiler import Constraint, ConstraintCompiler, Reply
from pagewarden_service.errors import Violation
from pagewarden_service.intake.chat_checks import check_for_template
from pagewarden_service.intake.checks import Checks
from pagewarden_service.intake.lanes import Lanes, Ticket
from pagewarden_service.intake.replies import closing_for, grammar_for, lay_out
from pagewarden_service.intake.served_model import ServedModel
from pagewarden_service.intake.truncation import (
    drop_oldest_turns,
    keep_end,
    stepped_room,
    turn_starts,
)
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
    def __init__(self, model: ServedModel, settings: Settings, engine: Engine) -> None:
        self._model = model
        self._settings = settings
        self._engine = engine
        self._constraints = ConstraintCompiler(model.vocabulary)
        # A burst that the scheduler could take whole is never refused here.
        self._lanes = Lanes(engine.ready.max_running + settings.max_queue + _SPARE_PLACES)

    async def prepare(self, request: ValidRequest, *, will_run: bool = True) -> Job:
        wait = request.max_queue_time
        wait = self._settings.max_queue_time if wait is None else wait
        constraint = request.constraint
        text_size = sum(text.size for text in (*request.prompts, *request.continuations))
        constraint_size = sum(map(sys.getsizeof, constraint.sources)) if constraint else 0
        held = text_size + constraint_size + request.options_size
        lane, ticket = self._lanes.for_text(text_size), Ticket(request.tenant, wait)
        # A small request costs little to read, and is then told of any fault of its own.
        if will_run and (constraint or request.reply or text_size > limits.SCREENED_BYTES):
            screen = partial(self._engine.screen, request.tenant, request.priority, wait)
            ticket = ticket._replace(screen=screen)
        prepare = self._prepare_scoring if request.continuations else self._prepare
        job = await lane.run(lambda: prepare(request, wait), text_size, held, ticket)
        wanted: Constraint | Reply | None = constraint
        closing, layout = None, job.layout
        if request.reply and layout:
            wanted = grammar_for(request.reply, layout, constraint)
            closing = closing_for(request.reply, layout)
        if wanted is None:
            return job
        size = sum(map(sys.getsizeof, wanted.sources))
        compiled = await self._lanes.constraints.run(
            partial(self._constraints.compile, wanted), size, held - constraint_size + size, ticket
        )
        if layout:
            json_starts = dict(zip(layout.calling.allowed, compiled.json_starts, strict=False))
            layout = replace(layout, json_starts=json_starts)
        sampling = replace(job.spec.sampling, grammar=compiled.grammar, closing=closing)
        return replace(job, spec=replace(job.spec, sampling=sampling), layout=layout)

    async def tokenize(self, prompt: Prompt, tenant: str) -> pb.TokenizeResponse:
        return await self._convert(
            lambda: pb.TokenizeResponse(token_ids=self._tokenize(prompt)), prompt.size, tenant
        )

    async def detokenize(
        self, ids: Sequence[int], tenant: str, *, spell: bool
    ) -> pb.DetokenizeResponse:
        def decode() -> pb.DetokenizeResponse:
            check = Checks()
            check_token_ids(check, ids, "token_ids", self._model)
            check.raise_found()
            if spell:
                return pb.DetokenizeResponse(spellings=map(self._model.codec.spell, ids))
            return pb.DetokenizeResponse(text=self._model.codec.decode(ids))

        return await self._convert(decode, 4 * len(ids), tenant)

    async def _convert(self, work: Callable[[], _T], size: int, tenant: str) -> _T:
        ticket = Ticket(tenant, self._settings.max_queue_time)
        return await self._lanes.for_text(size).run(work, size, size, ticket)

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
            tenant=request.tenant,
            cache_salt=request.cache_salt,
            adapter=request.adapter,
            max_queue_time=max_queue_time,
            priority=request.priority,
            has_stop_strings=bool(request.stop),
            rolling=request.rolling,
        )
        layout = None
        if request.reply:
            is_constrained = request.constraint is not None
            layout = lay_out(
                request.reply, prompts[0], self._model.formats, is_constrained=is_constrained
            )
        return Job(spec, length_limit, StopStrings(request.stop), fitted[0][1], layout)

    def _prepare_scoring(self, request: ValidRequest, max_queue_time: float) -> Job:
        [prompt], window = request.prompts, self._model.context_window
        context, continuations = self._tokenize(prompt), []
        self._check_ids(context, prompt.path)
        for each in request.continuations:
            assert not isinstance(each.content, Conversation)
            ids: Sequence[int] = (
                self._model.codec.encode_continuation(each.content)
                if isinstance(each.content, str)
                else each.content
            )
            self._check_ids(ids, each.path)
            if len(context) + len(ids) > window:
                raise errors.continuation_too_long(len(context) + len(ids), window, each.path)
            continuations.append(array("i", ids))
        spec = RequestSpec(
            prompts=(array("i", context),),
            budget=max(map(len, continuations)),
            choices=request.choices,
            sampling=request.sampling,
            tenant=request.tenant,
            cache_salt=request.cache_salt,
            adapter=request.adapter,
            max_queue_time=max_queue_time,
            priority=request.priority,
            continuations=tuple(continuations),
        )
        return Job(spec, pb.LENGTH_LIMIT_UNSPECIFIED, StopStrings(()), 0, None)

    def _token_ids(self, prompt: Prompt, request: ValidRequest) -> tuple[Sequence[int], int]:
        """The ids to compute, and how many were dropped to make them fit."""
        ids = whole = self._tokenize(prompt)
        room = self._room_for_prompt(len(whole), request)
        if len(ids) > room and request.truncation == pb.TRUNCATION_KEEP_END:
            ids = keep_end(ids, room, self._model.codec.bos_id)
        elif len(ids) > room and request.truncation:
            assert prompt.chat
            encode = partial(self._encode_chat, path=prompt.path)
            if request.truncation == pb.TRUNCATION_DROP_OLDEST_TURNS_IN_STEPS:
                room = stepped_room(prompt.chat, len(whole), room, encode)
            ids = drop_oldest_turns(prompt.chat, room, encode)
        # A last turn may be longer than `room`. It then has a shorter answer, like any prompt.
        if len(ids) >= self._window(request):
            raise self._too_long(len(ids), prompt, request)
        self._check_ids(whole if ids else ids, prompt.path)
        return array("i", ids), len(whole) - len(ids)

    def _check_ids(self, ids: Sequence[int], path: str) -> None:
        check = Checks()
        check.that(ids, path, "must come to at least one token")
        check_token_ids(check, ids, path, self._model)
        check.raise_found()

    def _window(self, request: ValidRequest) -> int:
        return request.rolling.window if request.rolling else self._model.context_window

    def _room_for_prompt(self, length: int, request: ValidRequest) -> int:
        """The length that truncation cuts a prompt to."""
        window = self._window(request)
        if request.max_tokens and not request.rolling:
            return window - request.max_tokens
        least = 0 if request.rolling else min(request.sampling.min_tokens, window - 2)
        answer = max(min(self._settings.default_max_tokens, window // 2), least)
        # No length must fit in the window, so nothing is lost while a fair answer still fits.
        return length if window - length >= max(answer // 4, least, 1) else window - answer

    def _too_long(self, length: int, prompt: Prompt, request: ValidRequest) -> errors.ApiError:
        what = "The prompt" if prompt is request.prompts[0] else "The negative prompt"
        remedy = "or split the text into parts"
        if request.truncation:
            what += ", cut to its system message and last turn,"
        elif not prompt.chat:
            remedy = "split the text into parts, or set truncation to TRUNCATION_KEEP_END"
        elif len(turn_starts(prompt.chat.messages)) > 1 and request.has_only_chats:
            # KEEP_END would cut off its system message, and cut through the template's markers.
            remedy = "or set truncation to TRUNCATION_DROP_OLDEST_TURNS"
        name = "rolling window" if request.rolling else "context window"
        return errors.prompt_too_long(length, self._window(request), what, name, remedy)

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
        if (room := self._model.context_window - max(lengths)) < budget and not request.rolling:
            budget, limit = room, pb.LENGTH_LIMIT_CONTEXT_WINDOW
        if request.max_tokens is None:
            cache, total = self._engine.ready.cache, self._engine.max_pages(request.tenant)
            fits = cache.largest_budget(lengths, request.choices, budget, total)
            # If too little fits, the scheduler refuses the least that the request could need.
            lowered = max(fits, request.sampling.min_tokens, 1)
            if lowered < budget:
                budget, limit = lowered, pb.LENGTH_LIMIT_CACHE_CAPACITY
        if request.sampling.min_tokens > budget:
            rule = f"must be at most {budget}, which is all that this request may generate"
            raise errors.invalid_request(Violation("min_tokens", rule))
        return budget, limit
