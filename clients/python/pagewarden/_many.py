"""Runs many requests, a bounded number at a time, and returns their outcomes in order."""

import asyncio
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, TypeAlias

from pagewarden._async_client import AsyncClient
from pagewarden._client import Client, Stream
from pagewarden._completion import Completion, gather
from pagewarden.errors import PagewardenError

_Request: TypeAlias = str | Mapping[str, Any]
_Outcome: TypeAlias = Completion | PagewardenError


def complete_many(
    client: Client,
    requests: Iterable[_Request],
    *,
    concurrency: int = 16,
    max_held: int = 1024,
) -> Generator[_Outcome, None, None]:
    """Yields each request's Completion or PagewardenError, in the order of `requests`.

    A request is a prompt, or a mapping of the keywords of `complete`, and is taken only when it can
    start. Up to `concurrency` run at once. They go on past a slow one, until `max_held` outcomes
    wait behind it. Any other exception, from `requests` or for a wrong keyword, is raised in its
    turn. Closing the generator, or dropping it, cancels what is running.
    """
    _check(requests, concurrency, max_held)
    return _in_threads(client, iter(requests), concurrency, max_held)


def complete_many_async(
    client: AsyncClient,
    requests: Iterable[_Request] | AsyncIterable[_Request],
    *,
    concurrency: int = 16,
    max_held: int = 1024,
) -> AsyncGenerator[_Outcome, None]:
    """`complete_many`, for `async for`. `requests` may be asynchronous too."""
    _check(requests, concurrency, max_held)
    return _in_tasks(client, _each(requests), concurrency, max_held)


def _check(requests: object, concurrency: int, max_held: int) -> None:
    if isinstance(requests, str | Mapping):  # its characters or keys would pass for prompts
        raise TypeError("requests is one request. Pass an iterable of them")
    if concurrency < 1 or max_held < 0:
        raise ValueError("concurrency must be at least 1, and max_held at least 0")


def _keywords(request: _Request) -> Mapping[str, Any]:
    return {"prompt": request} if isinstance(request, str) else request


def _in_threads(
    client: Client, unsent: Iterator[_Request], concurrency: int, max_held: int
) -> Generator[_Outcome, None, None]:
    outcomes: deque[Future[_Outcome]] = deque()
    running: dict[Future[_Outcome], Stream] = {}
    # Also at exit: any later, a reader may be frozen with its stream's lock, which would hang.
    cancel = weakref.finalize(client, _cancel, running)
    has_more = True
    try:
        while has_more or outcomes:
            for outcome in [each for each in running if each.done()]:
                del running[outcome]
            has_room = len(running) < concurrency and len(outcomes) < concurrency + max_held
            if starts := has_more and has_room:
                try:
                    outcomes.append(_start(client, next(unsent), running))
                except StopIteration:
                    has_more = False
                except Exception as error:
                    has_more = False
                    outcomes.append(Future())
                    outcomes[-1].set_exception(error)
            if outcomes and outcomes[0].done():
                yield outcomes.popleft().result()
            elif not starts:
                wait(running, return_when=FIRST_COMPLETED)
    finally:
        cancel()


def _cancel(running: dict[Future[_Outcome], Stream]) -> None:
    for stream in list(running.values()):
        stream.close()
    wait(list(running))


def _start(
    client: Client, request: _Request, running: dict[Future[_Outcome], Stream]
) -> Future[_Outcome]:
    outcome: Future[_Outcome] = Future()
    try:
        # Begun in the caller's thread, whose key and trace it must carry.
        stream = client.generate(**_keywords(request))
    except PagewardenError as error:
        outcome.set_result(error)
    else:
        # Not a pool's thread, which the interpreter would wait for after Ctrl-C.
        threading.Thread(target=_read, args=(stream, outcome), daemon=True).start()
        running[outcome] = stream
    return outcome


def _read(stream: Stream, outcome: Future[_Outcome]) -> None:
    try:
        outcome.set_result(gather(stream.request_id, stream))
    except PagewardenError as error:
        outcome.set_result(error)
    except Exception as error:
        outcome.set_exception(error)


async def _in_tasks(
    client: AsyncClient, unsent: AsyncGenerator[_Request, None], concurrency: int, max_held: int
) -> AsyncGenerator[_Outcome, None]:
    outcomes: deque[asyncio.Future[_Outcome]] = deque()
    running: set[asyncio.Future[_Outcome]] = set()
    has_more = True
    try:
        while has_more or outcomes:
            running = {outcome for outcome in running if not outcome.done()}
            has_room = len(running) < concurrency and len(outcomes) < concurrency + max_held
            if starts := has_more and has_room:
                try:
                    outcomes.append(asyncio.create_task(_complete(client, await anext(unsent))))
                    running.add(outcomes[-1])
                    await asyncio.sleep(0)  # it is sent before `unsent` can reuse its mapping
                except StopAsyncIteration:
                    has_more = False
                except Exception as error:
                    has_more = False
                    outcomes.append(asyncio.Future())
                    outcomes[-1].set_exception(error)
            if outcomes and outcomes[0].done():
                yield outcomes.popleft().result()
            elif not starts:
                await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for outcome in outcomes:
            outcome.cancel()
        await asyncio.gather(*outcomes, return_exceptions=True)


async def _complete(client: AsyncClient, request: _Request) -> _Outcome:
    try:
        return await client.complete(**_keywords(request))
    except PagewardenError as error:
        return error


async def _each(
    requests: Iterable[_Request] | AsyncIterable[_Request],
) -> AsyncGenerator[_Request, None]:
    if isinstance(requests, AsyncIterable):
        async for request in requests:
            yield request
    else:
        for request in requests:
            yield request
