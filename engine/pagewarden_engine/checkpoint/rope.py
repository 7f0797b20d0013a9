"""Reads RoPE's settings, in each spelling that transformers has used."""

import math
from dataclasses import dataclass
from functools import partial

from pagewarden_engine.checkpoint.fields import Fields


@dataclass(frozen=True, slots=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


@dataclass(frozen=True, slots=True)
class YarnScaling:
    factor: float
    slow_turns: float  # within the original context
    fast_turns: float
    original_context: int
    whole_pairs: bool  # whether the blend starts and ends on a pair of dimensions
    amplitude: float  # multiplies queries and keys


@dataclass(frozen=True, slots=True)
class PairScaling:
    factors: tuple[float, ...]  # each slows one pair of dimensions


RopeScaling = LinearScaling | Llama3Scaling | YarnScaling | PairScaling


@dataclass(frozen=True, slots=True)
class Rope:
    theta: float
    scaling: RopeScaling | None = None


def read_shared_rope(fields: Fields) -> Rope:
    """For a family whose layers all have the same."""
    # Where a file has both spellings, transformers takes the older one.
    section = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    return read_rope(fields, section, "rope_theta")


def read_rope(fields: Fields, section: Fields, theta_name: str) -> Rope:
    """Older files keep theta outside the section, in the field `theta_name`."""
    for place in (fields, section):
        if place.positive("partial_rotary_factor") not in (None, 1):
            raise place.refusal("partial_rotary_factor", "only 1 is supported")
    if section.get("llama_4_scaling_beta"):
        raise section.refusal("llama_4_scaling_beta", "queries are not scaled by their position")
    for name, value in section.values.items():
        if isinstance(value, dict) and name.isidentifier():
            raise section.refusal(name, "all layers of this family must have the same RoPE")
    place, name = (section, "rope_theta") if section.get("rope_theta") else (fields, theta_name)
    theta = place.required(name, place.positive(name))
    if theta <= 1:
        raise place.refusal(name, "must be above 1")
    return Rope(theta, _read_scaling(fields, section))


def _read_scaling(fields: Fields, section: Fields) -> RopeScaling | None:
    def factor(name: str) -> float:
        return section.required(name, section.positive(name))

    context = fields.size("max_position_embeddings")
    name = "original_max_position_embeddings"
    original = fields.integer(name) or section.integer(name) or context

    key = "type" if section.get("rope_type") is None else "rope_type"
    match section.text(key):
        case None if section.positive("factor") not in (None, 1):
            raise section.refusal("rope_type", "a factor needs one")
        case None | "default":
            return None
        case "linear":
            return LinearScaling(factor("factor"))
        case "llama3":
            low, high = factor("low_freq_factor"), factor("high_freq_factor")
            if high < low:
                raise section.refusal(
                    "high_freq_factor", f"must be at least low_freq_factor ({low})"
                )
            return Llama3Scaling(factor("factor"), low, high, original)
        case "yarn":
            return _read_yarn(section, section.positive("factor") or context / original, original)
        case _:
            raise section.refusal(key, "only default, linear, llama3 and yarn RoPE are supported")


def yarn_amplitude(factor: float, weight: float = 1) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _read_yarn(section: Fields, factor: float, original_context: int) -> YarnScaling:
    amplitude = partial(yarn_amplitude, factor)
    above, below = (section.number(name, 0, 100) for name in ("mscale", "mscale_all_dim"))
    implied = amplitude(above) / amplitude(below) if above and below else amplitude(1)
    return YarnScaling(
        factor,
        slow_turns=section.positive("beta_slow") or 1,
        fast_turns=section.positive("beta_fast") or 32,
        original_context=original_context,
        whole_pairs=section.flag("truncate") is not False,
        amplitude=section.positive("attention_factor") or implied,
    )
