"""What changes scores before temperature: guidance, bias, penalties, min_tokens, grammar.

Each works in place, and only on the draws that use it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pagewarden_engine.sampling.requests import Request
from pagewarden_engine.sampling.tensors import upload

# Finite, so that a token can be drawn even if every one is a stop token.
_SUPPRESSED = torch.finfo(torch.float32).min
# The highest scores that each byte of a mask allows its eight tokens. Clamping to them is several
# times faster on a CPU than masked_fill_, which is not vectorized.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.inf, -np.inf).astype(np.float32)


@dataclass(frozen=True, slots=True)
class DrawBatch:
    """Draws that are sampled together. Every field has one entry for each."""

    requests: Sequence[Request]
    options: NDArray[np.void]  # option_columns(requests)
    choices: NDArray[np.int32]
    positions: NDArray[np.int32]
    rows: NDArray[np.int32]
    negative_rows: NDArray[np.int32]

    def __getitem__(self, part: slice) -> "DrawBatch":
        return DrawBatch(
            self.requests[part],
            self.options[part],
            self.choices[part],
            self.positions[part],
            self.rows[part],
            self.negative_rows[part],
        )

    def output(self, draw: int) -> NDArray[np.int32]:
        return self.requests[draw].output(self.choices[draw], self.positions[draw])


def guide(scores: Tensor, checksums: Tensor, logits: Tensor, batch: DrawBatch) -> None:
    """Also adds each negative row's sum to its draw's checksum."""
    draws = (batch.negative_rows >= 0).nonzero()[0]
    if not len(draws):
        return
    index = upload(draws, scores)
    scale = upload(batch.options["guidance_scale"][draws, None], scores)
    negative = logits.index_select(0, upload(batch.negative_rows[draws], scores))
    checksums[index] += negative.sum(1)
    negative = negative.log_softmax(1)
    positive = scores.index_select(0, index).log_softmax(1)
    scores[index] = positive.sub_(negative).mul_(scale).add_(negative)


def add_biases(scores: Tensor, batch: DrawBatch) -> None:
    draws = batch.options["biased"].nonzero()[0]
    if not len(draws):
        return
    requests = [batch.requests[draw] for draw in draws.tolist()]
    cells = upload(_cells(scores, draws, [request.bias_ids for request in requests]), scores)
    biases = np.concatenate([request.biases for request in requests])
    scores.view(-1)[cells] += upload(biases, scores)


def penalize_repetition(scores: Tensor, batch: DrawBatch) -> None:
    penalties = batch.options["repetition_penalty"]
    draws = (penalties != 1).nonzero()[0]
    if not len(draws):
        return
    seen = [np.concatenate([batch.requests[draw].prompt_ids, batch.output(draw)]) for draw in draws]
    cells = upload(_cells(scores, draws, seen), scores)
    penalty = upload(np.repeat(penalties[draws], [len(ids) for ids in seen]), scores)
    # A token that was seen twice is written twice, with the same value.
    before = scores.view(-1)[cells]
    scores.view(-1)[cells] = torch.where(before < 0, before * penalty, before / penalty)


def penalize_output(scores: Tensor, batch: DrawBatch) -> None:
    presence, frequency = batch.options["presence_penalty"], batch.options["frequency_penalty"]
    draws = np.logical_or(presence, frequency).nonzero()[0]
    if not len(draws):
        return
    outputs = [batch.output(draw) for draw in draws]
    cells, counts = np.unique(_cells(scores, draws, outputs), return_counts=True)
    owners = cells // scores.shape[1]
    penalty = presence[owners] + frequency[owners] * counts.astype(np.float32)
    scores.view(-1)[upload(cells, scores)] -= upload(penalty, scores)


def suppress_early_stops(scores: Tensor, batch: DrawBatch) -> None:
    draws = (batch.positions < batch.options["min_tokens"]).nonzero()[0]
    if not len(draws):
        return
    cells = _cells(scores, draws, [batch.requests[draw].stop_ids for draw in draws.tolist()])
    scores.view(-1).index_fill_(0, upload(cells, scores), _SUPPRESSED)


def follow_grammars(scores: Tensor, batch: DrawBatch, valid_bits: NDArray[np.uint8]) -> list[int]:
    """Returns the draws whose grammar has failed, and leaves their scores as they are."""
    stuck, size = [], len(valid_bits)
    for draw in batch.options["constrained"].nonzero()[0].tolist():
        mask = batch.requests[draw].followers[batch.choices[draw]].mask()
        # A failed grammar allows nothing, and a head may be wider than its tokenizer.
        allowed = np.frombuffer((mask or b"").ljust(size, b"\0"), np.uint8, size) & valid_bits
        if allowed.any():
            ceilings = _CEILINGS.take(allowed, axis=0).ravel()[: scores.shape[1]]
            scores[draw].clamp_(max=upload(ceilings, scores))
        else:
            stuck.append(draw)
    return stuck


def _cells(
    scores: Tensor, draws: NDArray[np.intp], ids: Sequence[NDArray[np.int32]]
) -> NDArray[np.intp]:
    """Where each draw's ids are in the flattened scores."""
    starts = np.repeat(draws * scores.shape[1], [len(draw_ids) for draw_ids in ids])
    cells: NDArray[np.intp] = starts + np.concatenate(ids)
    return cells
