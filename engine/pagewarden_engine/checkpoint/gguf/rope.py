"""Reads RoPE's settings from a GGUF file."""

import struct
from dataclasses import replace

from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.gguf.sizes import Sizes
from pagewarden_engine.checkpoint.rope import (
    LinearScaling,
    LongScaling,
    PairScaling,
    QueryScaling,
    Rope,
    RopeScaling,
    YarnScaling,
    yarn_amplitude,
)
from pagewarden_engine.errors import StartupError

_PAIRS = "rope_freqs.weight"  # Llama 3's scaling, and Gemma 4's
_SHORT, _LONG = "rope_factors_short.weight", "rope_factors_long.weight"
FACTOR_TENSORS: dict[type, tuple[str, ...]] = {PairScaling: (_PAIRS,), LongScaling: (_SHORT, _LONG)}

_ORIGINAL = "rope.scaling.original_context_length"
_LEAST_FACTOR, _GREATEST_FACTOR = 1e-3, 1e6
_STILLEST_FACTOR = 1e31  # Gemma 4 gives 1e30 to the pairs that do not turn


def read_rope(sizes: Sizes, *, partial: bool = False) -> Rope:
    fields, scaling = sizes.fields, _read_scaling(sizes.fields)
    width = read_width(fields, "rope.dimension_count", sizes.head_dim, partial=partial)
    if _PAIRS in sizes.tensors:
        if scaling:
            raise fields.refusal("rope.scaling.type", f"{_PAIRS} scales RoPE already")
        scaling = PairScaling(_read_pair_factors(sizes, _PAIRS, width))
    return Rope(read_theta(fields, "rope.freq_base"), scaling, width)


def read_long_rope(sizes: Sizes) -> Rope:
    fields, rope = sizes.fields, read_rope(sizes, partial=True)
    name = "rope.scaling.attn_factor"
    amplitude = fields.number(name, _LEAST_FACTOR, 100) or 1
    if _LONG not in sizes.tensors:
        if amplitude != 1:
            raise fields.refusal(name, f"the file lacks the tensor {_LONG}")
        return rope
    if rope.scaling:
        raise fields.refusal("rope.scaling.type", f"{_LONG} scales RoPE already")
    short, long = (_read_pair_factors(sizes, each, rope.width) for each in (_SHORT, _LONG))
    return replace(rope, scaling=LongScaling(short, long, fields.size(_ORIGINAL), amplitude))


def read_query_scaling(fields: Fields) -> QueryScaling | None:
    weight = fields.number("attention.temperature_scale", 0, 100)
    return QueryScaling(weight, _read_original_context(fields)) if weight else None


def read_width(fields: Fields, name: str, head_dim: int, *, partial: bool) -> int | None:
    """How many of a head's dimensions turn. None is all."""
    if (width := fields.integer(name)) in (None, head_dim):
        return None
    if not partial:
        raise fields.refusal(name, f"only the size of a key, {head_dim}, is supported")
    if width not in range(2, head_dim, 2):
        raise fields.refusal(name, f"must be an even number of a key's {head_dim} dimensions")
    return width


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
            weight = fields.number("rope.scaling.yarn_log_multiplier", 0, 100) or 0
            return YarnScaling(
                factor,
                slow_turns=fields.positive("rope.scaling.yarn_beta_slow") or 1,
                fast_turns=fields.positive("rope.scaling.yarn_beta_fast") or 32,
                original_context=_read_original_context(fields),
                whole_pairs=fields.flag("rope.scaling.yarn_truncate") is not False,
                amplitude=yarn_amplitude(factor) / yarn_amplitude(factor, weight),
            )
        case _:
            raise fields.refusal("rope.scaling.type", "only none, linear and yarn are supported")


def _read_original_context(fields: Fields) -> int:
    return fields.integer(_ORIGINAL) or fields.size("context_length")


def _read_factor(fields: Fields, name: str) -> float | None:
    """To llama.cpp, 0 means that there is none."""
    return fields.number(name, _LEAST_FACTOR, _GREATEST_FACTOR) if fields.get(name) else None


def _read_pair_factors(sizes: Sizes, name: str, width: int | None) -> tuple[float, ...]:
    entry, pairs = sizes.tensors.get(name), (width or sizes.head_dim) // 2
    if entry and entry.type.name == "F32" and entry.shape == (pairs,):
        with entry.path.open("rb") as file:
            file.seek(entry.offset)
            factors = struct.unpack(f"<{pairs}f", file.read(entry.size).ljust(entry.size, b"\0"))
        if all(_LEAST_FACTOR <= factor <= _STILLEST_FACTOR for factor in factors):
            return factors
    raise StartupError(
        f"{sizes.fields.path}: {name} must be {pairs} F32 numbers from {_LEAST_FACTOR:g} to "
        f"{_STILLEST_FACTOR:g}."
    )
