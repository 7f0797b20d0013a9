"""Callers that go on in the background, for as long as a measurement lasts."""

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from pagewarden import AsyncClient


@asynccontextmanager
async def calling(
    observer: AsyncClient, callers: Iterable[Coroutine[Any, Any, NoReturn]]
) -> AsyncIterator[None]:
    """A caller that fails ends the measurement. The server is idle again afterwards."""
    async with asyncio.TaskGroup() as group:
        tasks = list(map(group.create_task, callers))
        yield
        for task in tasks:
            task.cancel()
    while (await observer.cache_stats()).running_requests:  # noqa: ASYNC110
        await asyncio.sleep(0.1)


async def output_rate(observer: AsyncClient, seconds: float) -> float:
    """Tokens a second, by the server's own count."""
    before, start = await observer.cache_stats(), time.perf_counter()
    await asyncio.sleep(seconds)
    after = await observer.cache_stats()
    return (after.completion_tokens - before.completion_tokens) / (time.perf_counter() - start)
