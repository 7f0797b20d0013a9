"""Reads a model's settings from GGUF's metadata."""

import logging
from dataclasses import replace

from pagewarden_engine.checkpoint.config import GenerationDefaults, ModelConfig
from pagewarden_engine.checkpoint.design import (
    MOST_EXPERTS,
    MOST_LAYERS,
    Design,
    Experts,
    LayerDesign,
)
from pagewarden_engine.checkpoint.fields import Fields, quote
from pagewarden_engine.checkpoint.gguf.architectures import Architecture, find_architecture
from pagewarden_engine.checkpoint.gguf.header import Array, Header, read_list
from pagewarden_engine.checkpoint.gguf.rope import PAIR_FACTORS, read_rope, read_theta
from pagewarden_engine.checkpoint.gguf.vocabulary import read_end_ids
from pagewarden_engine.checkpoint.rope import Rope
from pagewarden_engine.errors import StartupError

log = logging.getLogger(__name__)

_MOST_EXPERTS_IN_ALL = 1 << 15
_LONGEST_CONTEXT = 1 << 22  # RoPE's table has a row for each position
_DECLARED = {"F32": "float32", "F16": "float16"}  # any other type counts as bfloat16

# The architecture's own keys. Any other may ask for arithmetic that the decoder does not do.
_READ = {
    *("context_length", "embedding_length", "block_count", "feed_forward_length"),
    *("attention.head_count", "attention.head_count_kv", "attention.layer_norm_rms_epsilon"),
    *("attention.key_length", "attention.value_length", "rope.dimension_count"),
    *("expert_count", "expert_used_count", "expert_feed_forward_length"),
    *("rope.freq_base", "rope.scale_linear", "rope.scaling.type", "rope.scaling.factor"),
    *("rope.scaling.original_context_length", "rope.scaling.yarn_truncate"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
}
_READ_WITH_WINDOWS = {
    *("attention.sliding_window", "attention.sliding_window_pattern", "rope.freq_base_swa"),
}
_READ_WITH_MULTIPLIERS = {
    *("embedding_scale", "attention.scale", "residual_scale", "logit_scale"),
    # A Granite 4 with no Mamba layers has these all the same.
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size"),
    *("ssm.time_step_rank", "expert_shared_feed_forward_length"),
}
# Converters have written these, and they mean nothing for our architectures.
_IDLE = {
    *("vocab_size", "tensor_data_layout", "use_parallel_residual", "rope.scaling.finetuned"),
    "attention.layer_norm_epsilon",
}
_NEUTRAL: dict[str, object] = {
    "attention.causal": True,
    "attention.clamp_kqv": 0,
    "attention.max_alibi_bias": 0,
    "attention.sliding_window": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "pooling_type": 0,
    "expert_gating_func": 1,  # softmax
    "expert_shared_count": 0,
    "expert_shared_feed_forward_length": 0,
    "expert_weights_norm": True,
    "expert_weights_scale": 1,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_ROTATED_WEIGHTS = "prism."  # keys that have llama.cpp transform the inputs of matrices
_UNUSED_SAMPLING = ("mirostat", "xtc_probability")


def read_model_config(header: Header) -> ModelConfig:
    """Refuses, by name, any key that asks for arithmetic which the decoder does not do."""
    metadata, tensors = header.metadata, header.tensors
    architecture = find_architecture(metadata)
    fields = metadata.under(f"{metadata.get('general.architecture')}.")
    _refuse_foreign_keys(metadata, fields, architecture)

    hidden_size, heads = fields.size("embedding_length"), fields.size("attention.head_count")
    kv_heads = _read_kv_heads(fields) or heads
    if heads % kv_heads:
        raise fields.refusal("attention.head_count_kv", f"must divide the {heads} heads")
    head_dim = fields.integer("attention.key_length") or hidden_size // heads
    if head_dim % 2 or not head_dim:
        raise fields.refusal("attention.key_length", f"RoPE needs an even size, not {head_dim}")
    for name in ("attention.value_length", "rope.dimension_count"):
        if fields.integer(name) not in (None, head_dim):
            raise fields.refusal(name, f"only the size of a key, {head_dim}, is supported")

    # Sizes must be borne out by the file before anything is made that large.
    layers = fields.size("block_count", MOST_LAYERS)
    vocab_size = _rows_of(header, "token_embd.weight", None, hidden_size)
    _rows_of(header, f"blk.{layers - 1}.attn_q.weight", heads * head_dim, hidden_size)

    rope = read_rope(fields, tensors.get(PAIR_FACTORS), head_dim)
    experts = _read_experts(fields, layers)
    other_scores = layers == architecture.layers_with_other_scores
    design = replace(
        architecture.design,
        layers=tuple(
            replace(layer, experts=None if f"blk.{index}.ffn_up.weight" in tensors else experts)
            for index, layer in enumerate(_read_attention(fields, architecture, layers, rope))
        ),
        qkv_bias="blk.0.attn_q.bias" in tensors,
        output_bias="blk.0.attn_output.bias" in tensors,
        embedding_scale=hidden_size**0.5 if architecture.scaled_embedding else 1.0,
        score_scale=(hidden_size / heads) ** -0.5 if other_scores else None,
    )
    if architecture.multipliers:
        design = _with_multipliers(fields, design)
    epsilon = "attention.layer_norm_rms_epsilon"
    return ModelConfig(
        vocab_size=vocab_size,
        context_window=fields.size("context_length", _LONGEST_CONTEXT),
        hidden_size=hidden_size,
        intermediate_size=fields.size("feed_forward_length"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=fields.required(epsilon, fields.positive(epsilon)),
        design=design,
        tied_head="output.weight" not in tensors,
        dtype=_DECLARED.get(tensors[f"blk.{layers - 1}.attn_q.weight"].type.name, "bfloat16"),
        eos_ids=read_end_ids(metadata),
    )


def read_generation_defaults(metadata: Fields) -> GenerationDefaults:
    fields = metadata.under("general.sampling.")
    if unused := [fields.prefix + name for name in _UNUSED_SAMPLING if fields.get(name)]:
        log.warning("%s: these settings are not applied: %s.", fields.path, ", ".join(unused))
    if (top_p := fields.number("top_p", 0, 1)) == 0:
        raise fields.refusal("top_p", "must be above 0")
    top_k = fields.integer("top_k", lowest=-1)
    return GenerationDefaults(
        temperature=fields.number("temp", 0, 100),
        top_p=top_p,
        top_k=0 if top_k == -1 else top_k,
        min_p=fields.number("min_p", 0, 1),
        repetition_penalty=fields.number("penalty_repeat", 0.01, 100),
    )


def _refuse_foreign_keys(metadata: Fields, fields: Fields, architecture: Architecture) -> None:
    known = _READ | _IDLE | (_READ_WITH_WINDOWS if architecture.window_period else set())
    known |= _READ_WITH_MULTIPLIERS if architecture.multipliers else set()
    foreign = [key for key in metadata.values if key.startswith(_ROTATED_WEIGHTS)] + [
        fields.prefix + name
        for name, value in fields.values.items()
        if name not in known and value != _NEUTRAL.get(name)
    ]
    if foreign:
        raise StartupError(
            f"{fields.path}: {quote(foreign[0])} is {quote(metadata.get(foreign[0]))}, which asks "
            "for arithmetic that this architecture is not served with."
        )


def _read_kv_heads(fields: Fields) -> int | None:
    name = "attention.head_count_kv"
    if isinstance(fields.get(name), Array):
        first, *others = read_list(fields, name, int, fields.size("block_count", MOST_LAYERS))
        if first < 1 or any(each != first for each in others):
            raise fields.refusal(name, "every layer must have the same number, above 0")
        return int(first)
    return fields.integer(name)


def _with_multipliers(fields: Fields, design: Design) -> Design:
    def multiplier(name: str) -> float | None:
        return fields.number(name, 1e-6, 1e6)

    return replace(
        design,
        embedding_scale=multiplier("embedding_scale") or 1.0,
        score_scale=multiplier("attention.scale"),
        update_scale=multiplier("residual_scale") or 1.0,
        logit_scale=1 / fields.required("logit_scale", multiplier("logit_scale")),
    )


def _rows_of(header: Header, name: str, rows: int | None, columns: int) -> int:
    if (entry := header.tensors.get(name)) is None:
        raise StartupError(f"{header.metadata.path} lacks the tensor {name}.")
    if entry.shape != (due := (rows or entry.shape[0], columns)):
        raise StartupError(
            f"{entry.path}: {name} has shape {quote(entry.shape)}, but the model's settings call "
            f"for {quote(due)}."
        )
    return entry.shape[0]


def _read_attention(
    fields: Fields, architecture: Architecture, layers: int, rope: Rope
) -> list[LayerDesign]:
    full, ropeless = LayerDesign(rope), LayerDesign(None)
    if architecture.multipliers and fields.flag("rope.scaling.finetuned") is False:
        return [ropeless] * layers
    if period := architecture.ropeless_period:
        return [full if (index + 1) % period else ropeless for index in range(layers)]
    if not (window := fields.integer("attention.sliding_window", lowest=0)):
        return [full] * layers
    local = LayerDesign(Rope(read_theta(fields, "rope.freq_base_swa")), window)
    pattern = "attention.sliding_window_pattern"
    if isinstance(fields.get(pattern), Array):
        return [local if slides else full for slides in read_list(fields, pattern, bool, layers)]
    period = fields.over({pattern: architecture.window_period}).size(pattern)
    return [local if (index + 1) % period else full for index in range(layers)]


def _read_experts(fields: Fields, layers: int) -> Experts | None:
    most = min(MOST_EXPERTS, _MOST_EXPERTS_IN_ALL // layers)
    if not (count := fields.integer("expert_count", 0, most)):
        return None
    width = fields.integer("expert_feed_forward_length") or fields.size("feed_forward_length")
    return Experts(count, fields.size("expert_used_count", count), width, renormalized=True)
