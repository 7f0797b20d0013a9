"""top_k, top_p and min_p. Each comes down to a lowest probability that a token may have."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pagewarden_engine.sampling import tensors
from pagewarden_engine.sampling.tensors import take_rows, tiled, upload


def truncate(probabilities: Tensor, options: NDArray[np.void]) -> None:
    """Zeroes the tokens that the options exclude, in place. The likeliest always stays.

    As in transformers, top_k keeps every token that ties with the last. top_p keeps as many of
    its ties as it needs, lowest ids first.
    """
    ranked = ((options["top_k"] > 0) | (options["top_p"] < 1)).nonzero()[0]
    if len(ranked):
        rows = take_rows(probabilities, ranked)
        _keep_likeliest(rows, options["top_k"][ranked], options["top_p"][ranked])
        if rows is not probabilities:
            probabilities.index_copy_(0, upload(ranked, rows), rows)
    if options["min_p"].any():
        min_p = upload(options["min_p"][:, None], probabilities)
        _zero_below(probabilities, min_p * probabilities.amax(1, keepdim=True))


def _keep_likeliest(rows: Tensor, top_k: NDArray[np.int64], top_p: NDArray[np.float64]) -> None:
    shortcuts = tensors.can_inspect(rows)
    leaders = _sort_leaders(rows, top_k, top_p) if shortcuts else rows.sort(descending=True).values
    k, p = upload(top_k[:, None], rows), upload(top_p[:, None], rows)

    kth = leaders.gather(1, (k - 1).clamp_(0, leaders.shape[1] - 1)) * (k > 0)
    survivors = (leaders >= kth).sum(1, keepdim=True)
    mass = leaders.cumsum(1, dtype=torch.float64)
    whole = tiled(rows).sum(2).cumsum(1, dtype=torch.float64)[:, -1:]
    # top_p is a share of what top_k has left.
    share = p * torch.where(k > 0, mass.gather(1, (survivors - 1).clamp_(min=0)), whole)
    last = torch.searchsorted(mass, share).masked_fill_(p >= 1, leaders.shape[1])
    last = torch.minimum(last, (leaders > 0).sum(1, keepdim=True).minimum(survivors) - 1)
    cutoff = leaders.gather(1, last.clamp_(min=0))
    _zero_below(rows, cutoff)

    surplus = (leaders >= cutoff).sum(1, keepdim=True) - (last + 1)  # ties that top_p does not need
    if not shortcuts or surplus.any():
        ties = rows == cutoff
        rank = ties.cumsum(1, dtype=torch.int32)
        rows.masked_fill_(ties & (rank > rank[:, -1:] - surplus), 0)


def _zero_below(rows: Tensor, cutoff: Tensor) -> None:
    # A mask of floats, because torch's CPU kernels are not vectorized for one of bools.
    rows.mul_(torch.ge(rows, cutoff, out=torch.empty_like(rows)))


def _sort_leaders(rows: Tensor, top_k: NDArray[np.int64], top_p: NDArray[np.float64]) -> Tensor:
    """The start of each row's descending sort, padded with zeros: all that could be kept."""
    width = rows.shape[1]
    heads = []
    for row, k, p in zip(rows.numpy(), top_k.tolist(), top_p.tolist(), strict=True):
        # Tokens under (1 - p) / width add up to less than 1 - p, so top_p never reaches them.
        # Half of that leaves room for rounding.
        floor = np.partition(row, width - k)[width - k] if k else (1 - p) / width / 2
        heads.append(np.sort(row.compress(row >= floor if floor else row > 0))[::-1])
    leaders = np.zeros((len(heads), max(1, *map(len, heads))), np.float32)
    for padded, head in zip(leaders, heads, strict=True):
        padded[: len(head)] = head
    return torch.from_numpy(leaders)
