"""A mixture of experts in plain torch, for the back ends whose rows are tensors."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pagewarden_engine.checkpoint.design import Experts


def mix(
    router: Tensor, mlps: Sequence[Callable[[Tensor], Tensor]], experts: Experts, rows: Tensor
) -> Tensor:
    """Routes and sums in float32. The host waits to learn how many rows each expert has."""
    shares, picks = (rows.float() @ router.float().T).softmax(-1).topk(experts.per_token)
    if experts.renormalized:
        shares = shares / shares.sum(-1, keepdim=True)
    order = picks.flatten().argsort()  # expert after expert
    counts = picks.flatten().cpu().bincount(minlength=experts.count).tolist()
    members = torch.split(order // experts.per_token, counts)
    weights = torch.split(shares.flatten()[order, None], counts)

    total = torch.zeros_like(rows, dtype=torch.float32)
    for mlp, own, weight in zip(mlps, members, weights, strict=True):
        if len(own):
            total.index_add_(0, own, mlp(rows[own]) * weight)
    return total.to(rows.dtype)
