"""The real scheduler and a stand-in worker, stepped by hand. A step takes a second."""

from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.options import RequestSpec
from pagewarden_engine.scheduling.config import SchedulerConfig
from pagewarden_engine.scheduling.scheduler import Scheduler
from tests.simulation.worker import StandInWorker


class Rig:
    def __init__(self, total_pages=64, step_tokens=16, layers=CacheSpec.layers, **config):
        config = {"max_running": 32, "max_queue": 32} | config
        cache = CacheSpec(4, layers, "float32", step_tokens, config.get("speculate", 0))
        self.scheduler = Scheduler(
            SchedulerConfig(total_pages, cache, step_tokens, scoring_rows=32, **config)
        )
        self.ledger = self.scheduler.ledger
        self.worker = StandInWorker(cache)
        self.now = 0

    def submit(self, prompt, budget=4, max_queue_time=1000, **options):
        spec = RequestSpec((list(prompt),), budget, max_queue_time=max_queue_time, **options)
        return self.scheduler.submit(spec, self.now)

    def step(self):
        """Returns the lengths of the step's spans."""
        plan = self.scheduler.plan(self.now)
        self.now += 1
        self.scheduler.apply(self.worker.run(plan, {}), self.now)
        return list(plan.spans.lengths)

    def finish(self):
        """Returns the tokens that were computed."""
        computed = 0
        while self.scheduler.running:
            computed += sum(self.step())
        return computed
