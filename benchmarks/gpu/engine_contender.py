"""pagewarden's scheduler and worker, joined in one process."""

import gc
from collections import deque
from pathlib import Path

import torch

from benchmarks.gpu.hardware import clock
from benchmarks.gpu.workloads import MANY_STREAMS, SETTLING_STEPS, TIMED_STEPS, Figures, measure
from benchmarks.harness.errors import BenchmarkError
from pagewarden_engine.checkpoint.folder import FolderCheckpoint
from pagewarden_engine.host.policy import Policy, scheduler_for
from pagewarden_engine.protocol.messages import Tokens, WorkerConfig
from pagewarden_engine.protocol.options import RequestSpec, SamplingOptions
from pagewarden_engine.protocol.step import Plan
from pagewarden_engine.scheduling.request import Request
from pagewarden_engine.worker.assembly import assemble

_GREEDY = SamplingOptions(temperature=0)
_NOW = 0.0  # the scheduler's time matters only to requests that queue


class EngineContender:
    def __init__(self, config: WorkerConfig) -> None:
        self._device = config.device
        self._runner, ready = assemble(
            config, lambda: Tokens(config.model.vocab_size), lambda *_: None
        )
        self._steps_in_flight = ready.steps_in_flight
        self._scheduler = scheduler_for(config, ready, Policy(max_queue=0))
        self._plans: deque[Plan] = deque()
        self.description = " ".join(
            [
                f"back end {ready.attention} ({ready.kernels}), pages of {ready.cache.page_size}, "
                f"{ready.step_tokens} tokens a step, {ready.steps_in_flight} in flight.",
                *ready.warnings,
            ]
        )

    def decode_seconds(self, prompts: list[list[int]]) -> float:
        # The first streams decode while the last are prefilled, and must not end meanwhile.
        room = max(self._scheduler.config.step_tokens - len(prompts), 1)
        prefill_steps = sum(map(len, prompts)) // room + 1
        budget = prefill_steps + 2 * SETTLING_STEPS + TIMED_STEPS
        requests = [self._submit(prompt, budget) for prompt in prompts]
        outputs = [request.choices[0].output for request in requests]
        while min(map(len, outputs)) < SETTLING_STEPS:
            self._step()

        before, start = sum(map(len, outputs)), clock(self._device)
        for _ in range(TIMED_STEPS):
            self._step()
        seconds = clock(self._device) - start
        tokens, expected = sum(map(len, outputs)) - before, TIMED_STEPS * len(prompts)
        if tokens != expected:
            raise BenchmarkError(f"{TIMED_STEPS} steps gave {tokens} tokens, not {expected}.")

        for request in requests:
            self._scheduler.cancel(request, _NOW)
        while self._plans:
            self._step()
        return seconds

    def prefill_seconds(self, prompt: list[int]) -> float:
        start = clock(self._device)
        request = self._submit(prompt, budget=1)
        while not request.choices[0].output:
            self._step()
        return clock(self._device) - start

    def _submit(self, prompt: list[int], budget: int) -> Request:
        return self._scheduler.submit(RequestSpec((prompt,), budget, sampling=_GREEDY), _NOW)

    def _step(self) -> None:
        scheduler = self._scheduler
        while len(self._plans) < self._steps_in_flight and (plan := scheduler.plan(_NOW)):
            self._plans.append(plan)
        result = self._runner.run(self._plans.popleft())
        if result.broken:
            raise BenchmarkError("The logits hold a NaN or an infinity.")
        scheduler.apply(result, _NOW)
        scheduler.changed.clear()


def measure_engine(attention: str, folder: Path, device: str, context: int, runs: int) -> Figures:
    torch.set_grad_enabled(False)
    checkpoint = FolderCheckpoint(folder)
    model = checkpoint.config
    config = WorkerConfig(
        checkpoint=checkpoint,
        device=device,
        dtype="bfloat16",
        attention=attention,
        max_context=model.context_window,
        max_running=MANY_STREAMS,
    )
    contender = EngineContender(config)
    gc.freeze()  # as the worker does
    return measure(contender, model.vocab_size, context, runs)
