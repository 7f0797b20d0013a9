"""Reads a model's settings from GGUF's metadata."""

import logging

from pagewarden_engine.checkpoint.config import GenerationDefaults, ModelConfig
from pagewarden_engine.checkpoint.design import LayerDesign
from pagewarden_engine.checkpoint.fields import Fields, quote
from pagewarden_engine.checkpoint.gguf.architectures import Architecture, find_architecture
from pagewarden_engine.checkpoint.gguf.header import Entry, Header
from pagewarden_engine.checkpoint.gguf.sizes import Sizes, matrix_of, own_fields, read_sizes
from pagewarden_engine.checkpoint.gguf.vocabulary import read_end_ids
from pagewarden_engine.errors import StartupError

log = logging.getLogger(__name__)

_LONGEST_CONTEXT = 1 << 22  # RoPE's table has a row for each position
_DECLARED = {"F32": "float32", "F16": "float16"}  # any other type counts as bfloat16

# The keys that all architectures have. An unknown one may ask for other arithmetic.
_READ = {
    *("context_length", "embedding_length", "block_count", "feed_forward_length"),
    *("attention.head_count", "attention.head_count_kv", "attention.layer_norm_rms_epsilon"),
    *("attention.key_length", "attention.value_length", "rope.dimension_count"),
    *("expert_count", "expert_used_count", "expert_feed_forward_length"),
    *("rope.freq_base", "rope.scale_linear", "rope.scaling.type", "rope.scaling.factor"),
    *("rope.scaling.original_context_length", "rope.scaling.yarn_truncate"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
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
_UNUSED_SAMPLING = (
    *("general.sampling.mirostat", "general.sampling.xtc_probability"),
    "tokenizer.ggml.suppress_tokens",
)


def read_model_config(header: Header) -> ModelConfig:
    """Refuses, by name, any key that asks for arithmetic which the decoder does not do."""
    architecture = find_architecture(header.metadata)
    _refuse_foreign_keys(header.metadata, architecture)
    sizes = read_sizes(header)
    fields, design = sizes.fields, architecture.read_design(sizes)
    outputs = [_output_of(header, sizes, *each) for each in enumerate(design.layers)]
    epsilon = "attention.layer_norm_rms_epsilon"
    return ModelConfig(
        vocab_size=sizes.vocab_size,
        context_window=fields.size("context_length", _LONGEST_CONTEXT),
        hidden_size=sizes.hidden_size,
        intermediate_size=sizes.mlp_sizes[0],
        heads=sizes.heads,
        kv_heads=sizes.kv_heads[0],
        head_dim=sizes.head_dim,
        norm_eps=fields.required(epsilon, fields.positive(epsilon)),
        design=design,
        tied_head="output.weight" not in header.tensors,
        dtype=_DECLARED.get(outputs[-1].type.name, "bfloat16"),
        eos_ids=read_end_ids(header.metadata),
    )


def read_generation_defaults(metadata: Fields) -> GenerationDefaults:
    fields = metadata.under("general.sampling.")
    if unused := [name for name in _UNUSED_SAMPLING if metadata.get(name)]:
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


def _refuse_foreign_keys(metadata: Fields, architecture: Architecture) -> None:
    fields, known = own_fields(metadata), {*_READ, *_IDLE, *architecture.keys}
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


def _output_of(header: Header, sizes: Sizes, index: int, layer: LayerDesign) -> Entry:
    """The matrix that reads a layer's heads, and so bears out how many there are."""
    if rule := layer.recurrence:
        module, inputs = "ssm_out", rule.value_heads * rule.value_dim
    else:
        module, inputs = "attn_output", sizes.heads * (layer.head_dim or sizes.head_dim)
    return matrix_of(header, f"blk.{index}.{module}.weight", sizes.hidden_size, inputs)
