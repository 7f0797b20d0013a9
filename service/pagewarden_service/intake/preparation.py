"""Makes a valid request into a job for the engine: tokenizes its prompts and sets its budget."""

import asyncio
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pagewarden.v1 import inference_pb2 as pb
from pagewarden_engine.api import Ready, RequestSpec
from pagewarden_service import errors
from pagewarden_service.constraints.compiler import ConstraintCompiler
from pagewarden_service.errors import Violation
from pagewarden_service.intake.checks import Checks
from pagewarden_service.intake.lanes import Lanes
from pagewarden_service.intake.served_model import ServedModel
from pagewarden_service.intake.truncation import drop_oldest_turns, keep_end
from pagewarden_service.intake.validation import Prompt, ValidRequest, check_token_ids
from pagewarden_service.settings import Settings
from pagewarden_service.text.chat_template import ChatRejectedError, NoChatTemplateError
from pagewarden_service.text.stream import StopStrings

_SPARE_PLACES = 64  # for Quote, Tokenize and Detokenize


@dataclass(frozen=True, slots=True)
class Job:
    spec: RequestSpec
    length_limit: pb.LengthLimit.ValueType  # what set the budget
    stops: StopStrings
    truncated_tokens: int


class Preparer:
    def __init__(self, model: ServedModel, settings: Settings, pool: Ready) -> None:
        self._model = model
        self._settings = settings
        self._pool = pool
        self._constraints = ConstraintCompiler(model.vocabulary)
        # A burst that the scheduler could take whole is never refused here.
        self._lanes = Lanes(pool.max_running + settings.max_queue + _SPARE_PLACES)

    def prepare(self, request: ValidRequest) -> asyncio.Future[Job]:
        size = sum(prompt.size for prompt in request.prompts)
        return self._lanes.run(
            lambda: self._prepare(request), size, constrained=bool(request.constraint)
        )

    def tokenize(self, prompt: Prompt) -> asyncio.Future[Sequence[int]]:
        return self._lanes.run(lambda: self._tokenize(prompt), prompt.size)

    def detokenize(self, ids: list[int]) -> asyncio.Future[str]:
        return self._lanes.run(lambda: self._model.codec.decode(ids), 4 * len(ids))

    def _prepare(self, request: ValidRequest) -> Job:
        fitted = [self._token_ids(prompt, request) for prompt in request.prompts]
        prompts = tuple(ids for ids, _ in fitted)
        budget, length_limit = self._budget(request, [len(prompt) for prompt in prompts])
        sampling = request.sampling
        if request.constraint:
            sampling = replace(sampling, grammar=self._constraints.compile(request.constraint))
        wait = request.max_queue_time
        spec = RequestSpec(
            prompts=prompts,
            budget=budget,
            choices=request.choices,
            uncut_lengths=tuple(len(ids) + dropped for ids, dropped in fitted),
            sampling=sampling,
            prompt_logprobs=request.prompt_logprobs,
            cache_scope=request.cache_scope,
            max_queue_time=self._settings.max_queue_time if wait is None else wait,
            priority=request.priority,
            has_stop_strings=bool(request.stop),
        )
        return Job(spec, length_limit, StopStrings(request.stop), truncated_tokens=fitted[0][1])

    def _token_ids(self, prompt: Prompt, request: ValidRequest) -> tuple[Sequence[int], int]:
        """The ids to compute, and how many were dropped to make them fit."""
        ids = whole = self._tokenize(prompt)
        window, room = self._model.context_window, self._room_for_prompt(request)
        what = "The prompt" if prompt is request.prompts[0] else "The negative prompt"
        if len(ids) > room and request.truncation == pb.TRUNCATION_KEEP_END:
            ids = keep_end(ids, room, self._model.codec.bos_id)
        elif len(ids) > room and request.truncation:
            assert isinstance(prompt.content, list)
            ids = drop_oldest_turns(
                prompt.content, room, lambda chat: self._tokenize(replace(prompt, content=chat))
            )
            what += ", cut to its system message and last turn,"
        if len(ids) > room:
            raise errors.prompt_too_long(len(ids), window, room, what=what)
        check = Checks()
        check.that(ids, prompt.path, "must come to at least one token")
        check_token_ids(check, whole, prompt.path, self._model)
        check.raise_found()
        return array("i", ids), len(whole) - len(ids)

    def _room_for_prompt(self, request: ValidRequest) -> int:
        window = self._model.context_window
        if not request.truncation:
            return window - 1
        return window - (request.max_tokens or min(self._settings.default_max_tokens, window // 2))

    def _tokenize(self, prompt: Prompt) -> Sequence[int]:
        if isinstance(prompt.content, pb.TokenIds):
            return prompt.content.ids
        if isinstance(prompt.content, str):
            return self._model.codec.encode_prompt(prompt.content)
        try:
            return self._model.codec.encode_chat(prompt.content)
        except NoChatTemplateError:
            raise errors.no_chat_template() from None
        except ChatRejectedError as error:
            rule = errors.clip(f"was refused by the model's chat template: {error.reason}")
            raise errors.invalid_request(Violation(prompt.path, rule)) from None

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
