"""Runs a plan: the model over its spans, then the sampler over its draws."""

from collections.abc import Callable, Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from pagewarden_engine.backends.interface import StepLayout
from pagewarden_engine.sampling.sampler import Sampler
from pagewarden_engine.step import NO_SPAN, Plan, Spans, StepResult, int32s
from pagewarden_engine.worker.messages import WorkerConfig


def valid_ids(config: WorkerConfig) -> torch.Tensor:
    """Which of the model's ids may be drawn, as bool [model's vocabulary]."""
    valid = torch.arange(config.model.vocab_size) < config.vocab_size
    valid[list(config.missing_ids)] = False
    return valid


class Runner:
    def __init__(
        self,
        forward: Callable[[StepLayout], torch.Tensor],
        sampler: Sampler,
        page_size: int,
        wait_for_device: Callable[[], None] = lambda: None,
    ) -> None:
        self.wait_for_device = wait_for_device  # raises if the device is beyond use
        self._forward = forward
        self._sampler = sampler
        self._page_size = page_size
        self._last_tokens = int32s()

    def forget(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._sampler.close(key)

    def run(self, plan: Plan) -> StepResult:
        last_tokens, self._last_tokens = self._last_tokens, int32s()
        self.forget(plan.closed)
        for opening in plan.opened:
            self._sampler.open(opening)

        tokens = np.array(plan.spans.tokens, np.int32)
        pending = tokens < 0
        tokens[pending] = np.asarray(last_tokens)[-1 - tokens[pending]]

        spans, negative_spans = np.asarray(plan.draws.spans), np.asarray(plan.draws.negative_spans)
        needs_logits = np.zeros(len(plan.spans.starts), bool)
        needs_logits[spans] = needs_logits[negative_spans[negative_spans != NO_SPAN]] = True
        starts, lengths = np.asarray(plan.spans.starts), np.asarray(plan.spans.lengths)
        last_rows = lengths.cumsum(dtype=np.int32) - 1
        logits = self._forward(
            StepLayout(
                tokens, starts, lengths, self._page_tables(plan.spans), last_rows[needs_logits]
            )
        )
        if not spans.size:
            self.wait_for_device()  # or a fault in this step would be blamed on the next
            return StepResult(int32s())

        row_of_span = needs_logits.cumsum(dtype=np.int32) - 1
        negative_rows = np.where(negative_spans == NO_SPAN, -1, row_of_span[negative_spans])
        result = self._sampler.sample(logits, plan.draws, row_of_span[spans], negative_rows)
        self._last_tokens = result.tokens
        return result

    def _page_tables(self, spans: Spans) -> NDArray[np.int32]:
        counts = -(-np.add(spans.starts, spans.lengths) // self._page_size)
        tables = np.zeros((len(counts), counts.max()), np.int32)
        tables[np.arange(tables.shape[1]) < counts[:, None]] = spans.pages
        return tables
