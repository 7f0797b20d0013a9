"""Streams take turns on the event loop, as fast as it turns."""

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


def test_hundreds_of_streams_wake_a_few_in_each_turn_and_wait_for_no_clock():
    async def count_by_turn():
        asyncio.get_running_loop().time = lambda: 0.0
        engine, woken = Engine(SchedulerWithNews(), None, 1, lambda: None), []
        for index in range(256):
            engine.submit(RequestSpec(([1],), 1), 0, lambda index=index: woken.append(index))
        engine.stop_choice(None, None)
        at_once = len(woken)
        for _ in range(64):
            await asyncio.sleep(0)
        return at_once, woken

    at_once, woken = asyncio.run(count_by_turn())
    assert at_once <= 16
    assert woken == list(range(256))
