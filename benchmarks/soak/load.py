"""Offers requests to a server, and keeps count of how each one ends."""

import asyncio
import random
import time
from collections import Counter

from pagewarden import AsyncClient, AsyncStream, FinishReason, PagewardenError

MEAN_TOKENS = 32
HANG_SECONDS = 120
CANCEL_SHARE = 0.1  # half by the RPC, half by closing the stream
_CANCEL_WITHIN = 4.0  # seconds


class Load:
    def __init__(self, client: AsyncClient, vocab_size: int) -> None:
        self.endings: Counter[str] = Counter()
        self._client = client
        self._rng = random.Random(0)
        self._vocabulary = range(vocab_size)
        self._prefixes = [self._rng.choices(self._vocabulary, k=32) for _ in range(4)]
        self._calls: set[asyncio.Task[None]] = set()
        self._completed_by_second: Counter[int] = Counter()  # tokens, by when they arrived

    async def saturate(self, outstanding: int, seconds: float) -> None:
        """Keeps the server full, with no refusals and no cancels."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            while len(self._calls) < outstanding:
                self._start(cancel=False)
            await asyncio.wait(self._calls, timeout=left, return_when=asyncio.FIRST_COMPLETED)

    async def offer(self, per_second: float, seconds: float) -> None:
        """Poisson arrivals that take no notice of the server's state."""
        due = time.monotonic()
        end = due + seconds
        while (due := due + self._rng.expovariate(per_second)) < end:
            await asyncio.sleep(due - time.monotonic())
            self._start(cancel=self._rng.random() < CANCEL_SHARE)

    async def settle(self) -> None:
        await asyncio.gather(*self._calls)

    def completed_rate(self, start: float, end: float) -> float:
        """Tokens a second in that time, of requests that have gone on to finish."""
        seconds = range(int(start) + 1, int(end))
        return sum(self._completed_by_second[second] for second in seconds) / len(seconds)

    def _start(self, *, cancel: bool) -> None:
        call = asyncio.create_task(self._call(cancel))
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)

    async def _call(self, cancel: bool) -> None:
        try:
            async with asyncio.timeout(HANG_SECONDS):
                ending = await self._stream(cancel)
        except TimeoutError:
            ending = "hung"
        except PagewardenError as error:
            ending = error.reason or error.code.name
        self.endings[ending] += 1

    async def _stream(self, cancel: bool) -> str:
        rng, wanted = self._rng, self._rng.randint(MEAN_TOKENS - 16, MEAN_TOKENS + 16)
        prompt = rng.choice(self._prefixes) + rng.choices(self._vocabulary, k=rng.randint(4, 20))
        arrivals: Counter[int] = Counter()
        reason = FinishReason.FINISH_REASON_UNSPECIFIED
        async with self._client.generate(
            prompt_ids=prompt, max_tokens=wanted, ignore_eos=True
        ) as stream:
            canceller = asyncio.create_task(self._cancel_soon(stream)) if cancel else None
            try:
                async for message in stream:
                    arrivals[int(time.monotonic())] += len(message.token_ids)
                    reason = message.finish_reason
            finally:
                if canceller:
                    canceller.cancel()
        if cancel and reason != FinishReason.FINISH_REASON_LENGTH:
            return "cancelled"
        if arrivals.total() != wanted:
            return "wrong length"
        self._completed_by_second.update(arrivals)
        return "finished"

    async def _cancel_soon(self, stream: AsyncStream) -> None:
        await asyncio.sleep(self._rng.uniform(0, _CANCEL_WITHIN))
        if self._rng.random() < 0.5:
            stream.close()
        else:
            await self._client.cancel(stream.request_id)
