"""What each value of general.architecture implies, and its file does not say."""

from dataclasses import dataclass

from pagewarden_engine.checkpoint.design import Design
from pagewarden_engine.checkpoint.fields import Fields


@dataclass(frozen=True, slots=True)
class Architecture:
    design: Design  # but for its layers, biases and scales
    interleaved_pairs: bool = False  # the converter reorders the rows of queries and keys
    window_period: int | None = None  # all layers have the window but the last of so many
    scaled_embedding: bool = False  # by the root of its width
    # The size that has this many layers scales its scores by width / heads, not by its head size.
    layers_with_other_scores: int | None = None
    ropeless_period: int | None = None  # the last of so many layers has no RoPE
    multipliers: bool = False  # Granite's four, and its switch for RoPE


_QWEN3 = Architecture(Design((), head_norms=True))
_ARCHITECTURES = {
    "llama": Architecture(Design(()), interleaved_pairs=True),  # Mistral and Mixtral too
    "qwen2": Architecture(Design(())),
    "qwen3": _QWEN3,
    "qwen3moe": _QWEN3,
    "granite": Architecture(Design(()), interleaved_pairs=True, multipliers=True),
    "smollm3": Architecture(Design(()), interleaved_pairs=True, ropeless_period=4),
    # The converter has added the 1 to its norms' weights.
    "gemma3": Architecture(
        Design((), head_norms=True, output_norms=True, activation="gelu_tanh"),
        window_period=6,
        scaled_embedding=True,
        layers_with_other_scores=62,
    ),
}


def find_architecture(metadata: Fields) -> Architecture:
    if metadata.text("general.type") not in (None, "model"):
        raise metadata.refusal("general.type", "only a whole language model can be served")
    if architecture := _ARCHITECTURES.get(metadata.text("general.architecture") or ""):
        return architecture
    raise metadata.refusal(
        "general.architecture", f"only these are supported: {', '.join(_ARCHITECTURES)}"
    )
