"""What a family declares, and readers for the fields that several families have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pagewarden_engine.checkpoint.design import MOST_EXPERTS, Activation, Design, Experts
from pagewarden_engine.checkpoint.fields import Fields

_LAYER_TYPES = ("full_attention", "sliding_attention")
_ACTIVATIONS: dict[str | None, Activation] = {
    None: "silu",
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


@dataclass(frozen=True, slots=True)
class Family:
    architectures: tuple[str, ...]  # transformers' classes, the usual one first
    defaults: Mapping[str, object]  # transformers' values for fields that a file leaves out
    read_design: Callable[[Fields, int], Design]  # given the number of layers
    text_section: str | None = None  # where a multimodal config keeps its decoder's fields
    mlp_size_name: str = "intermediate_size"


def read_activation(fields: Fields, name: str = "hidden_act") -> Activation:
    if activation := _ACTIVATIONS.get(fields.text(name)):
        return activation
    raise fields.refusal(name, 'only "silu" and "gelu_pytorch_tanh" are supported')


def read_sliding(fields: Fields, layers: int, by_default: Callable[[int], bool]) -> list[bool]:
    """Which layers have the window. A file without layer_types leaves that to the family's rule."""
    types = fields.get("layer_types")
    if types is None:
        return [by_default(index) for index in range(layers)]
    if not (
        isinstance(types, list)
        and len(types) == layers
        and all(each in _LAYER_TYPES for each in types)
    ):
        raise fields.refusal("layer_types", f"must be {layers} of {' or '.join(_LAYER_TYPES)}")
    return [each == "sliding_attention" for each in types]


def read_shared_window(fields: Fields, layers: int, window: int | None) -> int | None:
    """For a family that gives its window to every layer or to none."""
    if not all(read_sliding(fields, layers, lambda _: True)) and window is not None:
        raise fields.refusal("layer_types", "this model_type has its window on every layer")
    return window


def read_experts(fields: Fields, size_name: str, *, renormalized: bool) -> Experts:
    name = "num_local_experts" if fields.get("num_local_experts") is not None else "num_experts"
    count = fields.size(name, MOST_EXPERTS)
    per_token = fields.size("num_experts_per_tok", count)
    return Experts(count, per_token, fields.size(size_name), renormalized)
