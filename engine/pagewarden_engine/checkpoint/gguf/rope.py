"""Reads RoPE's settings from a GGUF file."""

import struct

from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.gguf.header import Entry
from pagewarden_engine.checkpoint.rope import (
    LinearScaling,
    PairScaling,
    Rope,
    RopeScaling,
    YarnScaling,
    yarn_amplitude,
)
from pagewarden_engine.errors import StartupError

PAIR_FACTORS = "rope_freqs.weight"  # Llama 3's scaling, as a tensor
_LEAST_FACTOR, _GREATEST_FACTOR = 1e-3, 1e6


def read_rope(fields: Fields, pair_factors: Entry | None, head_dim: int) -> Rope:
    scaling = _read_scaling(fields)
    if pair_factors:
        if scaling:
            raise fields.refusal("rope.scaling.type", f"{PAIR_FACTORS} scales RoPE already")
        scaling = _read_pair_factors(pair_factors, head_dim // 2)
    return Rope(read_theta(fields, "rope.freq_base"), scaling)


def read_theta(fields: Fields, name: str) -> float:
    if (theta := fields.positive(name) or 1e4) <= 1:
        raise fields.refusal(name, "must be above 1")
    return theta


def _read_scaling(fields: Fields) -> RopeScaling | None:
    factor = _read_factor(fields, "rope.scaling.factor") or _read_factor(
        fields, "rope.scale_linear"
    )
    factor = factor or 1
    match fields.text("rope.scaling.type"):
        case "none":
            return None
        case None | "linear":
            return None if factor == 1 else LinearScaling(factor)
        case "yarn":
            original = fields.integer("rope.scaling.original_context_length")
            return YarnScaling(
                factor,
                slow_turns=fields.positive("rope.scaling.yarn_beta_slow") or 1,
                fast_turns=fields.positive("rope.scaling.yarn_beta_fast") or 32,
                original_context=original or fields.size("context_length"),
                whole_pairs=fields.flag("rope.scaling.yarn_truncate") is not False,
                amplitude=yarn_amplitude(factor),
            )
        case _:
            raise fields.refusal("rope.scaling.type", "only none, linear and yarn are supported")


def _read_factor(fields: Fields, name: str) -> float | None:
    """To llama.cpp, 0 means that there is none."""
    return fields.number(name, _LEAST_FACTOR, _GREATEST_FACTOR) if fields.get(name) else None


def _read_pair_factors(entry: Entry, pairs: int) -> PairScaling:
    if entry.type.name == "F32" and entry.shape == (pairs,):
        with entry.path.open("rb") as file:
            file.seek(entry.offset)
            factors = struct.unpack(f"<{pairs}f", file.read(entry.size).ljust(entry.size, b"\0"))
        if all(_LEAST_FACTOR <= factor <= _GREATEST_FACTOR for factor in factors):
            return PairScaling(factors)
    raise StartupError(
        f"{entry.path}: {entry.name} must be {pairs} F32 numbers from {_LEAST_FACTOR:g} to "
        f"{_GREATEST_FACTOR:g}."
    )
