"""Streams take turns on the event loop, and get the time that requests and results leave."""

import asyncio
from types import SimpleNamespace

from pagewarden_engine.api import Engine, RequestSpec


class SchedulerWithNews:
    """Takes requests, and has a token for them all once one is stopped."""

    def __init__(self):
        self.requests, self.changed, self.urgent = {}, {}, []

    def submit(self, spec, now, deadline):
        key = len(self.requests)
        return self.requests.setdefault(key, SimpleNamespace(key=key, state=None, is_settled=False))

    def stop_choice(self, request, choice, now):
        self.changed.update(self.requests)


def batches(*, requests_keep_coming):
    """How many of 256 streams wake in each interval."""

    async def count():
        timers, sizes = [], [0]
        asyncio.get_running_loop().call_later = lambda seconds, wake: timers.append(wake)
        engine, spec = Engine(SchedulerWithNews(), None, 1, lambda: None), RequestSpec(([1],), 1)

        def on_change():
            sizes[-1] += 1

        for _ in range(256):
            engine.submit(spec, 0, on_change)
        engine.stop_choice(None, None)
        while timers:
            if requests_keep_coming:
                engine.submit(spec, 0, on_change)
            sizes.append(0)
            timers.pop()()
        return sizes

    return asyncio.run(count())


def test_hundreds_of_streams_wake_in_a_few_intervals_when_the_loop_is_free():
    sizes = batches(requests_keep_coming=False)
    assert sum(sizes) == 256
    assert len(sizes) <= 12


def test_streams_make_way_for_new_requests():
    sizes = batches(requests_keep_coming=True)
    assert (sum(sizes), max(sizes)) == (256, 4)
