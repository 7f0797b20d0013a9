"""The values of general.architecture that are served, and the keys that each may have."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from pagewarden_engine.checkpoint.design import Design
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.gguf import designs
from pagewarden_engine.checkpoint.gguf.sizes import Sizes

# What the converter moves: the rows of queries and keys, or a recurrent layer's value heads.
Reordered = Literal["pairs", "value_heads"] | None


@dataclass(frozen=True, slots=True)
class Architecture:
    read_design: Callable[[Sizes], Design]
    keys: tuple[str, ...] = ()  # beside those that all have
    reordered: Reordered = None


_WINDOWS = "attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"
_STATES = (
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size"),
    *("ssm.time_step_rank", "expert_shared_feed_forward_length"),
)
_QWEN3_NEXT = (
    *_STATES,
    *("full_attention_interval", "attention.recurrent_layers", "rope.dimension_sections"),
    "nextn_predict_layers",
)
_GEMMA4 = (
    *_WINDOWS,
    *("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"),
    *("attention.shared_kv_layers", "embedding_length_per_layer_input", "final_logit_softcapping"),
)
# A Granite 4 with no Mamba layers has their keys all the same.
_GRANITE = "embedding_scale", "attention.scale", "residual_scale", "logit_scale", *_STATES
_MISTRAL3 = "rope.scaling.yarn_log_multiplier", "attention.temperature_scale"

_ARCHITECTURES = {
    "llama": Architecture(designs.llama, reordered="pairs"),  # Mistral and Mixtral too
    "mistral3": Architecture(designs.mistral3, _MISTRAL3, "pairs"),
    "qwen2": Architecture(designs.llama),
    "qwen3": Architecture(designs.qwen3),
    "qwen3moe": Architecture(designs.qwen3),
    "qwen3next": Architecture(designs.qwen3_next, _QWEN3_NEXT),
    "qwen35": Architecture(designs.qwen3_next, _QWEN3_NEXT, "value_heads"),
    "qwen35moe": Architecture(designs.qwen3_next, _QWEN3_NEXT, "value_heads"),
    "gemma2": Architecture(
        designs.gemma2, (*_WINDOWS, "attn_logit_softcapping", "final_logit_softcapping")
    ),
    "gemma3": Architecture(designs.gemma3, _WINDOWS),
    "gemma4": Architecture(designs.gemma4, _GEMMA4),
    "gpt-oss": Architecture(designs.gpt_oss, _WINDOWS),
    "phi3": Architecture(designs.phi3, ("attention.sliding_window", "rope.scaling.attn_factor")),
    "granite": Architecture(designs.granite, _GRANITE, "pairs"),
    "smollm3": Architecture(designs.smollm3, ("attention.rope_pattern",), "pairs"),
}


def find_architecture(metadata: Fields) -> Architecture:
    if metadata.text("general.type") not in (None, "model"):
        raise metadata.refusal("general.type", "only a whole language model can be served")
    if architecture := _ARCHITECTURES.get(metadata.text("general.architecture") or ""):
        return architecture
    raise metadata.refusal(
        "general.architecture", f"only these are supported: {', '.join(_ARCHITECTURES)}"
    )
