"""Joins the operator's choices with what the worker can do, to make a scheduler."""

import math
from dataclasses import dataclass

from pagewarden_engine.protocol.messages import Ready, WorkerConfig
from pagewarden_engine.scheduling.config import SchedulerConfig
from pagewarden_engine.scheduling.scheduler import Scheduler


@dataclass(frozen=True, slots=True)
class Policy:
    """Fields mean what the flags of the same names do."""

    max_queue: int
    overcommit: float = 1.0
    step_timeout: float = math.inf


def scheduler_for(config: WorkerConfig, ready: Ready, policy: Policy) -> Scheduler:
    return Scheduler(
        SchedulerConfig(
            total_pages=ready.total_pages,
            cache=ready.cache,
            step_tokens=ready.step_tokens,
            prefill_beside_streams=ready.prefill_beside_streams,
            max_running=ready.max_running,
            max_queue=policy.max_queue,
            scoring_rows=config.scoring_rows,
            context_window=config.max_context,
            overcommit=policy.overcommit,
            speculate=config.speculate,
            has_draft_model=config.draft is not None,
        )
    )
