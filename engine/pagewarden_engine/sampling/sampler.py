"""Turns a step's logits into tokens."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pagewarden_engine.grammar import Grammars
from pagewarden_engine.protocol.step import Draws, Opening, StepResult, TokenLogprobs
from pagewarden_engine.sampling import adjustments, tensors
from pagewarden_engine.sampling.adjustments import DrawBatch
from pagewarden_engine.sampling.randomness import uniform_pairs
from pagewarden_engine.sampling.requests import NO_LOGPROBS, Request, option_columns
from pagewarden_engine.sampling.selection import best_tokens, likeliest_tokens, random_tokens
from pagewarden_engine.sampling.tensors import pad_to_tiles, take_rows, upload
from pagewarden_engine.sampling.truncation import truncate

_CPU_BATCH_BYTES = 2 << 20  # of scores at once, so that the passes over them stay in cache
# A token this far below the best is rarer than a 53-bit random number can express. Dropping it
# keeps probabilities out of the subnormal range, where a CPU is slow.
_NEGLIGIBLE = -60.0


class Sampler:
    """Samples with each request's own options, and remembers what its penalties need.

    On one CPU thread, a draw's bits do not depend on the other draws. On a GPU, a step waits for
    the device once.
    """

    def __init__(self, valid_ids: Tensor, grammars: Grammars | None = None) -> None:
        """valid_ids is bool [model's vocabulary], on the logits' device: what may be drawn."""
        self._vocab_size = len(valid_ids)
        self._invalid_ids = (~valid_ids).nonzero().flatten()
        self._is_valid = valid_ids.cpu().numpy()
        self._valid_bits = np.packbits(self._is_valid, bitorder="little")
        self._any_valid_id = int(valid_ids.nonzero()[0])
        self._grammars = grammars
        self._requests: dict[int, Request] = {}

    def open(self, opening: Opening) -> None:
        self._requests[opening.key] = Request(opening, self._vocab_size, self._grammars)

    def close(self, key: int) -> None:
        self._requests.pop(key, None)

    @torch.inference_mode()
    def sample(
        self,
        logits: Tensor,
        draws: Draws,
        rows: NDArray[np.int32],
        negative_rows: NDArray[np.int32],
    ) -> StepResult:
        """Draws from float32 logits, [outputs, vocabulary].

        Draw i reads rows[i], and negative_rows[i] for guidance unless that is -1.
        """
        requests = [self._requests[key] for key in draws.requests]
        if (
            tensors.can_inspect(logits)
            and all(request.plain_greedy for request in requests)
            and max(negative_rows.tolist(), default=0) < 0
            and (tokens := self._highest(logits, rows.tolist()))
        ):
            return StepResult(array("i", tokens))

        choices, positions = np.asarray(draws.choices), np.asarray(draws.positions)
        step = DrawBatch(
            requests, option_columns(requests), choices, positions, rows, negative_rows
        )
        size = _CPU_BATCH_BYTES // (4 * self._vocab_size) if logits.is_cpu else len(requests)
        size = max(size, 1)

        result = StepResult(array("i"))
        for first in range(0, len(requests), size):
            self._sample_batch(logits, step[first : first + size], result)

        for draw, request in enumerate(requests):
            if request.penalized:
                request.remember(draws.choices[draw], draws.positions[draw], result.tokens[draw])
            if request.followers:
                request.followers[draws.choices[draw]].advance([result.tokens[draw]])
        return result

    def _highest(self, logits: Tensor, rows: list[int]) -> list[int] | None:
        """Greedy draws in few calls, each of which is slow once a step has emptied the caches.

        Returns None if a row is broken or its best id is invalid.
        """
        scores, checksums = logits.numpy(), logits.sum(1).numpy()
        tokens = []
        for row in rows:
            token = int(scores[row].argmax())
            if not (self._is_valid[token] and math.isfinite(checksums[row])):
                return None
            tokens.append(token)
        return tokens

    @torch.inference_mode()
    def score(
        self, logits: Tensor, targets: Sequence[int], alternatives: int
    ) -> list[TokenLogprobs]:
        """The log-probability of each row's target, as a draw of it would report."""
        tokens = upload(np.array(targets, np.int64)[:, None], logits)
        ids, values = _download(self._rank(logits.log_softmax(1), tokens, alternatives))
        rows = zip(ids.tolist(), values.tolist(), strict=True)
        return [_token_logprobs(*row, alternatives) for row in rows]

    def _sample_batch(self, logits: Tensor, batch: DrawBatch, result: StepResult) -> None:
        scores = logits.index_select(0, upload(batch.rows, logits))  # [draws, vocabulary]
        checksums = scores.sum(1)  # finite only if every logit is
        reporting = (batch.options["logprobs"] != NO_LOGPROBS).nonzero()[0]
        logprobs = take_rows(scores, reporting).log_softmax(1) if len(reporting) else None

        adjustments.guide(scores, checksums, logits, batch)
        adjustments.add_biases(scores, batch)
        adjustments.penalize_repetition(scores, batch)
        adjustments.penalize_output(scores, batch)
        adjustments.suppress_early_stops(scores, batch)
        stuck = adjustments.follow_grammars(scores, batch, self._valid_bits)
        tokens, peaks = _choose(self._exclude_invalid(scores), batch)

        # The peak joins in because an option can make a huge logit overflow.
        outputs = [tokens, checksums[:, None] + peaks]
        if logprobs is not None:
            alternatives = int(batch.options["logprobs"].max())
            outputs += self._rank(logprobs, take_rows(tokens, reporting), alternatives)
        drawn, checks, *ranking = _download(outputs)

        first = len(result.tokens)
        broken = ~np.isfinite(checks[:, 0])
        drawn[broken] = self._any_valid_id
        result.tokens.extend(drawn[:, 0].tolist())
        result.broken += (broken.nonzero()[0] + first).tolist()
        result.stuck += [first + draw for draw in stuck]
        if ranking:
            wanted = batch.options["logprobs"][reporting]
            for draw, count, ids, values in zip(
                reporting.tolist(),
                wanted.tolist(),
                *(part.tolist() for part in ranking),
                strict=True,
            ):
                if not broken[draw]:
                    result.logprobs[first + draw] = _token_logprobs(ids, values, count)

    def _exclude_invalid(self, scores: Tensor) -> Tensor:
        if self._invalid_ids.numel():
            scores.index_fill_(1, self._invalid_ids, -torch.inf)
        return pad_to_tiles(scores)

    def _rank(self, logprobs: Tensor, tokens: Tensor, alternatives: int) -> list[Tensor]:
        """Returns ids and log-probabilities, [rows, 1 + alternatives]. The drawn token is first."""
        logprobs = self._exclude_invalid(logprobs)
        if alternatives:
            tokens = torch.cat([tokens, likeliest_tokens(logprobs, alternatives)], dim=1)
        return [tokens, logprobs.gather(1, tokens)]


def _choose(scores: Tensor, batch: DrawBatch) -> tuple[Tensor, Tensor]:
    """Returns each row's token and its highest score, [draws, 1]. Overwrites the scores."""
    best = best_tokens(scores)
    peaks = scores.gather(1, best)
    warm = batch.options["temperature"].nonzero()[0]
    if not len(warm):
        return best, peaks

    options = batch.options.take(warm)
    # With the peak at zero, even the lowest temperature cannot overflow upwards.
    scores = take_rows(scores, warm).sub_(take_rows(peaks, warm))
    scores.div_(upload(options["temperature"][:, None], scores))
    probabilities = torch.threshold_(scores, _NEGLIGIBLE, -torch.inf).softmax(1)
    truncate(probabilities, options)
    uniforms = uniform_pairs(options["seed"], batch.choices[warm], batch.positions[warm])
    tokens = random_tokens(probabilities, uniforms)
    return best.index_copy_(0, upload(warm, scores), tokens), peaks


def _download(outputs: list[Tensor]) -> list[NDArray[np.generic]]:
    """Brings tensors to the host, with one wait for the device."""
    copies = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in outputs]
    if outputs[0].is_cuda:
        torch.cuda.current_stream(outputs[0].device).synchronize()
    return [copy.numpy() for copy in copies]


def _token_logprobs(ids: list[int], values: list[float], count: int) -> TokenLogprobs:
    while values[count] == -math.inf and count:  # more were asked for than there are valid ids
        count -= 1
    return TokenLogprobs(values[0], ids[1 : count + 1], values[1 : count + 1])
