"""The sizes and policies that the scheduler works within."""

import sys
from dataclasses import dataclass

from pagewarden_engine.protocol.cache import CacheSpec


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    total_pages: int
    cache: CacheSpec
    step_tokens: int
    max_running: int  # sequences
    max_queue: int  # requests
    scoring_rows: int  # of logits for scoring prompts, beyond one for each sequence that may run
    prefill_beside_streams: int = sys.maxsize  # tokens in a step that decodes, unless it has more
    context_window: int = sys.maxsize
    overcommit: float = 1.0  # each budget is divided by this at admission
    speculate: int = 0  # the longest draft
    has_draft_model: bool = False
