"""What a family declares, and readers for the fields that several families have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from pagewarden_engine.checkpoint.design import MOST_EXPERTS, Activation, Design, Experts
from pagewarden_engine.checkpoint.fields import Fields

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
    mlp_size_name: str = "intermediate_size"


@dataclass(frozen=True, slots=True)
class Multimodal:
    """A model that is served as its text part, which its text_config describes."""

    architecture: str
    text_types: tuple[str, ...]  # the default first


def read_head_dim(fields: Fields) -> int:
    heads = fields.size("num_attention_heads")
    head_dim = fields.integer("head_dim") or fields.size("hidden_size") // heads
    if head_dim % 2 or not head_dim:
        raise fields.refusal("head_dim", f"RoPE needs heads of an even size, not {head_dim}")
    return head_dim


def read_activation(fields: Fields, name: str = "hidden_act") -> Activation:
    if activation := _ACTIVATIONS.get(fields.text(name)):
        return activation
    raise fields.refusal(name, 'only "silu" and "gelu_pytorch_tanh" are supported')


def read_layers_of_type(
    fields: Fields, layers: int, kind: str, by_default: Callable[[int], bool]
) -> list[bool]:
    """The others have full attention. A file without layer_types leaves it to the family's rule."""
    types = fields.get("layer_types")
    if types is None:
        return [by_default(index) for index in range(layers)]
    if not (
        isinstance(types, list)
        and len(types) == layers
        and all(each in ("full_attention", kind) for each in types)
    ):
        raise fields.refusal("layer_types", f"must be {layers} of full_attention or {kind}")
    return [each == kind for each in types]


def read_sliding(fields: Fields, layers: int, by_default: Callable[[int], bool]) -> list[bool]:
    return read_layers_of_type(fields, layers, "sliding_attention", by_default)


def read_shared_window(fields: Fields, layers: int, window: int | None) -> int | None:
    """For a family that gives its window to every layer or to none."""
    if not all(read_sliding(fields, layers, lambda _: True)) and window is not None:
        raise fields.refusal("layer_types", "this model_type has its window on every layer")
    return window


def read_sparse(fields: Fields, layers: int) -> list[bool]:
    """Which layers have experts, as Qwen's configs say it."""
    period, dense = fields.size("decoder_sparse_step"), fields.get("mlp_only_layers") or []
    if not isinstance(dense, list):
        raise fields.refusal("mlp_only_layers", "must be a list of layers")
    return [(index + 1) % period == 0 and index not in dense for index in range(layers)]


def read_experts(fields: Fields, size_name: str, *, renormalized: bool) -> Experts:
    name = "num_local_experts" if fields.get("num_local_experts") is not None else "num_experts"
    count = fields.size(name, MOST_EXPERTS)
    per_token = fields.size("num_experts_per_tok", count)
    return Experts(count, per_token, fields.size(size_name), renormalized)
