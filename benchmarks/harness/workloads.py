"""What the servers are asked to do."""

import random
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Workload:
    """Streams that start at once. Lengths are in tokens, for each stream."""

    name: str
    streams: int
    prompt: int  # after the prefix
    output: int
    prefix: int = 0  # common to all the streams, and cold
    counts_prompt: bool = False  # else the rate counts output tokens
    # Each server reads the prompt once, untimed, and every run finds it in the prefix cache. The
    # rate is taken from the first token to the last.
    decode_only: bool = False
    top_p: float | None = None  # else it is greedy

    @property
    def counted_tokens(self) -> int:
        return self.streams * (self.prefix + self.prompt if self.counts_prompt else self.output)

    @property
    def stream_length(self) -> int:
        return self.prefix + self.prompt + self.output

    def draw_prompts(self, rng: random.Random, vocab_size: int) -> list[list[int]]:
        """Random ids, so that no cache helps by accident."""
        prefix = rng.choices(range(vocab_size), k=self.prefix)
        return [prefix + rng.choices(range(vocab_size), k=self.prompt) for _ in range(self.streams)]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("single", streams=1, prompt=16, output=128),
        Workload("batch", streams=16, prompt=64, output=64),
        Workload("sampled", streams=16, prompt=64, output=64, top_p=0.9),
        Workload("prefill", streams=1, prompt=2048, output=1, counts_prompt=True),
        Workload("shared", streams=16, prefix=512, prompt=16, output=32),
        Workload("long", streams=1, prompt=4096, output=64, decode_only=True),
    )
}

# Touches every weight, every slot, and the code for both prefill and decode.
WARM_UP = Workload("warm-up", streams=16, prompt=8, output=4)
