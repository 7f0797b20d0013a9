"""The sizes and policies that the scheduler works within."""

from dataclasses import dataclass

# Rows of logits that a step has for scoring prompts, beyond one for each sequence that may run.
SCORING_ROWS = 32


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    total_pages: int
    page_size: int
    step_tokens: int
    max_running: int  # sequences
    max_queue: int  # requests
    overcommit: float = 1.0  # each budget is divided by this at admission
    speculate: int = 0  # the longest draft
    scoring_rows: int = SCORING_ROWS
