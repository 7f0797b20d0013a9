"""A Gated DeltaNet layer, from its normalized input to its heads' outputs."""

import numpy as np

from pagewarden_engine.checkpoint.design import DeltaRule
from pagewarden_engine.model.backend import Batch, DeltaSpec, Rows
from pagewarden_engine.model.loader import Loader, Operation, Part, in_each_group


def load_recurrence(
    loader: Loader[Rows, Batch], rule: DeltaRule, place: int
) -> Operation[Rows, Batch]:
    """`place` is its layer of the pool."""
    config = loader.config
    parts = _fused_inputs(rule) if config.design.fused_recurrence else _inputs(rule)
    to_inputs = loader.projection(config.hidden_size, *parts)
    spec = DeltaSpec(
        place,
        rule,
        convolution=loader.floats("conv1d.weight", rule.channels, 1, rule.taps)[:, 0],
        rates=-np.exp(loader.floats("A_log", rule.value_heads)),
        step_biases=loader.floats("dt_bias", rule.value_heads),
        gain=loader.floats("norm.weight", rule.value_dim),  # unlike the others, it has no offset
        eps=config.norm_eps,
    )
    recur = loader.backend.delta_rule(spec)
    return lambda rows, batch: recur(to_inputs(rows, batch), batch)


def _inputs(rule: DeltaRule) -> list[Part]:
    return [
        Part("in_proj_qkv", rule.channels),
        Part("in_proj_z", rule.value_heads * rule.value_dim),
        Part("in_proj_b", rule.value_heads),
        Part("in_proj_a", rule.value_heads),
    ]


def _fused_inputs(rule: DeltaRule) -> list[Part]:
    """Each key head's rows are together, with those of the value heads that take it."""

    def sorted_out(module: str, *widths: int) -> Part:
        rows = [run for runs in in_each_group(rule.key_heads, *widths) for run in runs]
        return Part(module, rule.key_heads * sum(widths), rows)

    takers = rule.value_heads // rule.key_heads
    values = takers * rule.value_dim
    return [
        sorted_out("in_proj_qkvz", rule.key_dim, rule.key_dim, values, values),
        sorted_out("in_proj_ba", takers, takers),
    ]
