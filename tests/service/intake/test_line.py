"""A line never loses or doubles a place, whatever is cancelled, refused or timed out."""

import asyncio
import random

import pytest

from pagewarden_service.errors import ApiError
from pagewarden_service.intake.line import Line


@pytest.mark.parametrize("seed", range(20))
def test_places_and_room_all_come_back(seed):
    rng, line, inside = random.Random(seed), Line("tried", places=2, capacity=20), set()

    async def visit(weight):
        await line.enter(rng.choice("abc"), rng.random(), weight, patience=rng.choice([0, 60]))
        inside.add(asyncio.current_task())
        try:
            assert len(inside) <= 2
            for _ in range(rng.randrange(9)):
                await asyncio.sleep(0)
        finally:
            inside.remove(asyncio.current_task())
            line.leave(weight)

    async def crowd():
        visits = []
        for _ in range(200):
            visits.append(asyncio.create_task(visit(rng.randint(1, 8))))
            await asyncio.sleep(0)
            if rng.random() < 0.3:
                rng.choice(visits[-6:]).cancel()
        endings = await asyncio.gather(*visits, return_exceptions=True)
        assert {type(each) for each in endings} == {type(None), ApiError, asyncio.CancelledError}
        await line.enter("", 0, 10, patience=0)
        await line.enter("", 0, 10, patience=0)
        with pytest.raises(ApiError, match="Too many"):
            await line.enter("", 0, 1, patience=0)

    asyncio.run(crowd())


def test_a_full_line_refuses_its_last_and_not_its_newest():
    async def crowd():
        line = Line("tried", places=1, capacity=10)
        await line.enter("", 0, 1, patience=0)
        large, small = (asyncio.create_task(line.enter("", size, size, 60)) for size in (9, 2))
        with pytest.raises(ApiError, match="Too many"):
            await large
        line.leave(1)
        await small

    asyncio.run(crowd())


def test_a_tenant_that_fills_the_line_takes_only_its_turn():
    async def crowd():
        line, order = Line("tried", places=1, capacity=7), []

        async def visit(tenant, rank):
            await line.enter(tenant, rank, 1, 60)
            order.append(tenant)
            line.leave(1)

        await line.enter("flood", 0, 1, 60)
        visits = [asyncio.create_task(visit("flood", 0)) for _ in range(6)]
        visits += [asyncio.create_task(visit("quiet", 9)) for _ in range(2)]
        await asyncio.sleep(0)
        line.leave(1)
        await asyncio.gather(*visits, return_exceptions=True)
        return order

    assert asyncio.run(crowd()) == ["flood", "quiet", "flood", "quiet", "flood", "flood"]
