"""Runs a plan: the model over its spans, then the sampler over its draws."""

from collections.abc import Callable, Iterable, Sequence
from typing import Generic

import numpy as np
from numpy.typing import NDArray

from pagewarden_engine.grammar import Grammars
from pagewarden_engine.model.backend import StepLayout
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.messages import Tokens
from pagewarden_engine.protocol.step import NO_SPAN, Plan, Scoring, StepResult, int32s
from pagewarden_engine.sampling.chooser import Chooser
from pagewarden_engine.sampling.following import Followers
from pagewarden_engine.sampling.sampler import Logits, Sampler
from pagewarden_engine.worker.drafter import Drafter
from pagewarden_engine.worker.layouts import last_rows_of, layout_of


def make_sampler(
    width: int, tokens: Tokens, chooser_for: Callable[[NDArray[np.bool_]], Chooser[Logits]]
) -> Sampler[Logits]:
    valid = np.arange(width) < tokens.vocab_size
    valid[list(tokens.missing_ids)] = False
    followers = Followers(Grammars(tokens.vocabulary)) if tokens.vocabulary else None
    return Sampler(chooser_for(valid), valid, followers)


class Runner(Generic[Logits]):
    def __init__(
        self,
        forward: Callable[[StepLayout], Logits],
        sampler: Sampler[Logits],
        cache: CacheSpec,
        wait_for_device: Callable[[], None] = lambda: None,
        drafter: Drafter | None = None,
    ) -> None:
        self.wait_for_device = wait_for_device  # raises if the device is beyond use
        self._forward = forward
        self._sampler = sampler
        self._cache = cache
        self._drafter = drafter
        self._last_tokens = int32s()

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._sampler.close(key)

    def run(self, plan: Plan) -> StepResult:
        last_tokens, self._last_tokens = self._last_tokens, int32s()
        self.forget(plan.closed)
        for opening in plan.opened:
            self._sampler.open(opening)
        is_idle = not plan.spans.tokens
        result = StepResult(int32s()) if is_idle else self._compute(plan, last_tokens)
        if followers := self._sampler.followers:
            result.late_grammars, result.slow_grammars = followers.report(idle=is_idle)
        return result

    def _compute(self, plan: Plan, last_tokens: Sequence[int]) -> StepResult:
        spans, negative_spans = np.asarray(plan.draws.spans), np.asarray(plan.draws.negative_spans)
        last_rows = last_rows_of(plan.spans)
        guided = negative_spans != NO_SPAN
        needs_logits = np.zeros(len(plan.spans.tokens), bool)
        needs_logits[last_rows[spans]] = needs_logits[last_rows[negative_spans[guided]]] = True
        scored_rows = [_rows_of(scoring, last_rows) for scoring in plan.scorings]
        for rows in scored_rows:
            needs_logits[rows] = True
        layout = layout_of(plan.spans, self._cache, needs_logits.nonzero()[0].astype(np.int32))
        pending = layout.tokens < 0
        layout.tokens[pending] = np.asarray(last_tokens)[-1 - layout.tokens[pending]]
        guesses = []
        if plan.drafting:
            assert self._drafter
            guesses = self._drafter.fill(plan.drafting, layout)
        logits = self._forward(layout)

        place = needs_logits.cumsum(dtype=np.int32) - 1  # of each token's row among the logits
        scores = [
            self._sampler.score(
                logits,
                slice(place[rows.start], place[rows.start] + len(scoring.targets)),
                scoring.targets,
                scoring.alternatives,
            )
            for scoring, rows in zip(plan.scorings, scored_rows, strict=True)
        ]
        if not spans.size:
            self.wait_for_device()  # or a fault in this step would be blamed on the next
            return StepResult(int32s(), scores=scores)

        negative_rows = np.where(guided, place[last_rows[negative_spans]], -1)
        result = self._sampler.sample(logits, plan.draws, place[last_rows[spans]], negative_rows)
        result.scores, result.guesses = scores, guesses
        self._last_tokens = result.tokens
        return result


def _rows_of(scoring: Scoring, last_rows: NDArray[np.int32]) -> slice:
    end = int(last_rows[scoring.span]) + 1 - scoring.rows_after
    return slice(end - len(scoring.targets), end)
