"""Checks that every server runs the same model, without which a rate means nothing.

Rounding changes greedy tokens, the more so with quantized or random weights, and one change spoils
all that follows. So each server gives only the next token, at several places in one text, and
pagewarden says how much less likely it finds that token than its own.
"""

from collections.abc import Sequence
from statistics import mean

from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.pagewarden_peer import PagewardenPeer
from benchmarks.harness.peer import Peer

# A trained model has to look back by position to repeat this, which a wrong RoPE order spoils.
_TEXT = 2 * "Seven amber foxes carried Norway's quiet violins under a marble kettle on Tuesday. "
_PLACES = 12
# Nats. On the same weights, rounding costs a small part of one, and a wrong RoPE order nearly 3.
# Random weights that are quantized in two ways are about 2 apart, and unrelated ones over 10.
_SAME_WEIGHTS, _SAME_ORIGINAL = 1.5, 6


async def check_agreement(
    ours: PagewardenPeer, others: Sequence[Peer], *, same_weights: bool
) -> dict[str, float]:
    """Returns each server's mean shortfall, in nats."""
    ids = await ours.client.tokenize(_TEXT)
    found: dict[str, list[float]] = {peer.program.name: [] for peer in others}
    for end in range(len(ids) - _PLACES, len(ids) if others else 0):
        prompt = ids[:end]
        [best] = (await ours.generate(prompt, 1)).token_ids
        for peer in others:
            # llama-server names no token that ends in mid-character.
            for token in (await peer.generate(prompt, 1)).token_ids:
                found[peer.program.name].append(await _shortfall(ours, prompt, best, token))

    for name, shortfalls in found.items():
        if len(shortfalls) < _PLACES / 2:
            raise BenchmarkError(f"{name} named only {len(shortfalls)} of {_PLACES} tokens.")
        if mean(shortfalls) > (_SAME_WEIGHTS if same_weights else _SAME_ORIGINAL):
            raise BenchmarkError(
                f"{name} does not run the same model: {ours.program.name} finds its greedy tokens "
                f"{mean(shortfalls):.1f} nats less likely than its own."
            )
    return {name: mean(shortfalls) for name, shortfalls in found.items()}


async def _shortfall(ours: PagewardenPeer, prompt: Sequence[int], best: int, token: int) -> float:
    async def logprob(last: int) -> float:
        ids = [*prompt, last]
        scored = await ours.client.complete(prompt_ids=ids, prompt_logprobs=True, max_tokens=1)
        return scored.prompt_logprobs[-1].logprob

    return 0 if token == best else await logprob(best) - await logprob(token)
