"""Reads RoPE's settings, in each spelling that transformers has used."""

import math
from dataclasses import dataclass, replace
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


@dataclass(frozen=True, slots=True)
class ProportionalScaling:
    share: float  # of the pairs, fastest first, that turn at all
    factor: float  # slows those


@dataclass(frozen=True, slots=True)
class LongScaling:
    """The short factors serve a context window up to the original, and the long ones any other."""

    short_factors: tuple[float, ...]  # each slows one pair of dimensions
    long_factors: tuple[float, ...]
    original_context: int
    amplitude: float  # multiplies the dimensions that turn


RopeScaling = (
    LinearScaling | Llama3Scaling | YarnScaling | PairScaling | ProportionalScaling | LongScaling
)


@dataclass(frozen=True, slots=True)
class QueryScaling:
    """Multiplies a query by 1 + weight * log(1 + position // period)."""

    weight: float
    period: int


@dataclass(frozen=True, slots=True)
class Rope:
    theta: float
    scaling: RopeScaling | None = None
    width: int | None = None  # the first dimensions of a head, which turn. None is all.
    query_scaling: QueryScaling | None = None


_SHARE, _QUERY_WEIGHT = "partial_rotary_factor", "llama_4_scaling_beta"
_ORIGINAL = "original_max_position_embeddings"


def read_shared_rope(
    fields: Fields, *, partial_of: int | None = None, scaled_queries: bool = False
) -> Rope:
    """For a family whose layers all have the same. If it may be partial, give a head's size."""
    section, width, query_scaling = _shared_section(fields), None, None
    if partial_of:
        width = _read_width(fields, section, partial_of)
        fields, section = fields.without(_SHARE), section.without(_SHARE)
    if scaled_queries and (weight := section.number(_QUERY_WEIGHT, 0, 100)):
        query_scaling = QueryScaling(weight, section.size(_ORIGINAL))
        section = section.without(_QUERY_WEIGHT)
    rope = read_rope(fields, section, "rope_theta")
    return replace(rope, width=width, query_scaling=query_scaling)


def read_rope(fields: Fields, section: Fields, theta_name: str) -> Rope:
    """Older files keep theta outside the section, in the field `theta_name`."""
    for place in (fields, section):
        if place.positive(_SHARE) not in (None, 1):
            raise place.refusal(_SHARE, "only 1 is supported")
    return Rope(_read_theta(fields, section, theta_name), _read_scaling(fields, section))


def read_proportional_rope(fields: Fields, section: Fields) -> Rope:
    """For a family that may have that type, as well as the usual ones."""
    if section.text(_type_name(section)) != "proportional":
        return read_rope(fields, section, "rope_theta")
    share = section.number(_SHARE, 0, 1)
    scaling = ProportionalScaling(1 if share is None else share, section.positive("factor") or 1)
    return Rope(_read_theta(fields, section, "rope_theta"), scaling)


def read_long_rope(fields: Fields, head_dim: int) -> Rope:
    """For Phi, whose first files called LongRoPE su or yarn."""
    section = _shared_section(fields)
    if section.text(_type_name(section)) not in ("longrope", "su", "yarn"):
        return read_shared_rope(fields, partial_of=head_dim)
    for name in ("short_mscale", "long_mscale"):
        if section.get(name) is not None:
            raise section.refusal(name, "only attention_factor is supported")
    width = _read_width(fields, section, head_dim)
    short, long = (
        _read_factors(section, name, (width or head_dim) // 2)
        for name in ("short_factor", "long_factor")
    )
    original = fields.required(_ORIGINAL, fields.integer(_ORIGINAL, lowest=2))
    factor = section.positive("factor") or fields.size("max_position_embeddings") / original
    amplitude = section.positive("attention_factor") or long_amplitude(factor, original)
    scaling = LongScaling(short, long, original, amplitude)
    return Rope(_read_theta(fields, section, "rope_theta"), scaling, width)


def long_amplitude(factor: float, original_context: int) -> float:
    return math.sqrt(1 + math.log(max(factor, 1), original_context))


def _shared_section(fields: Fields) -> Fields:
    # Where a file has both spellings, transformers takes the older one.
    return fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")


def _type_name(section: Fields) -> str:
    return "type" if section.get("rope_type") is None else "rope_type"


def _read_theta(fields: Fields, section: Fields, theta_name: str) -> float:
    if section.get(_QUERY_WEIGHT):
        raise section.refusal(_QUERY_WEIGHT, "queries are not scaled by their position")
    for name, value in section.values.items():
        if isinstance(value, dict) and name.isidentifier():
            raise section.refusal(name, "all layers of this family must have the same RoPE")
    place, name = (section, "rope_theta") if section.get("rope_theta") else (fields, theta_name)
    theta = place.required(name, place.positive(name))
    if theta <= 1:
        raise place.refusal(name, "must be above 1")
    return theta


def _read_width(fields: Fields, section: Fields, head_dim: int) -> int | None:
    place = fields if section.get(_SHARE) is None else section
    width = int(head_dim * (place.positive(_SHARE) or 1))
    if width % 2 or not 0 < width <= head_dim:
        raise place.refusal(_SHARE, f"must give an even number of a head's {head_dim} dimensions")
    return None if width == head_dim else width


def _read_factors(section: Fields, name: str, pairs: int) -> tuple[float, ...]:
    factors = section.get(name)
    if not (
        isinstance(factors, list)
        and len(factors) == pairs
        and all(type(each) in (int, float) and 1e-3 <= each <= 1e6 for each in factors)
    ):
        raise section.refusal(name, f"must be {pairs} numbers from 0.001 to 1e6")
    return tuple(map(float, factors))


def _read_scaling(fields: Fields, section: Fields) -> RopeScaling | None:
    def factor(name: str) -> float:
        return section.required(name, section.positive(name))

    context = fields.size("max_position_embeddings")
    original = fields.integer(_ORIGINAL) or section.integer(_ORIGINAL) or context

    key = _type_name(section)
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
            raise section.refusal(key, "this model_type takes default, linear, llama3 or yarn RoPE")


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
