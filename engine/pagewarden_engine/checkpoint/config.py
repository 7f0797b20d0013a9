"""Reads config.json and generation_config.json, as transformers 4 and 5 write them."""

from dataclasses import dataclass
from pathlib import Path

from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.json_files import read_json


@dataclass(frozen=True, slots=True)
class LinearScaling:
    factor: float


@dataclass(frozen=True, slots=True)
class Llama3Scaling:
    factor: float
    low_frequency_factor: float
    high_frequency_factor: float
    original_context: int


RopeScaling = LinearScaling | Llama3Scaling


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int  # the head's width, which may exceed the tokenizer's size
    context_window: int
    layers: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    rope_theta: float
    rope_scaling: RopeScaling | None
    attention_bias: bool
    tied_head: bool
    dtype: str  # as declared; each tensor's own type is in the weight files
    eos_ids: frozenset[int]


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    """What the model's authors recommend. None where they say nothing."""

    eos_ids: frozenset[int] = frozenset()
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None


def read_model_config(folder: Path) -> ModelConfig:
    """Refuses, by name, any setting that asks for arithmetic which the decoder does not do."""
    path = folder / "config.json"
    fields = Fields(path, read_json(path))
    _check_supported(fields)

    def size(name: str) -> int:
        return fields.required(name, fields.integer(name))

    hidden_size = size("hidden_size")
    heads = size("num_attention_heads")
    kv_heads = fields.integer("num_key_value_heads") or heads
    if heads % kv_heads:
        raise fields.refusal("num_key_value_heads", f"must divide num_attention_heads ({heads})")
    head_dim = fields.integer("head_dim") or hidden_size // heads
    if head_dim % 2 or not head_dim:
        raise fields.refusal("head_dim", f"RoPE needs heads of an even size, not {head_dim}")

    vocab_size = size("vocab_size")
    eos_ids = fields.token_ids("eos_token_id")
    if any(token >= vocab_size for token in eos_ids):
        raise fields.refusal("eos_token_id", f"must be below vocab_size ({vocab_size})")

    # Where a file has both spellings, transformers takes the older one.
    rope = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    for place in (fields, rope):
        if place.positive("partial_rotary_factor") not in (None, 1):
            raise place.refusal("partial_rotary_factor", "only 1 is supported")
    context_window = fields.integer("max_position_embeddings") or 2048

    return ModelConfig(
        vocab_size=vocab_size,
        context_window=context_window,
        layers=size("num_hidden_layers"),
        hidden_size=hidden_size,
        intermediate_size=size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=fields.positive("rms_norm_eps") or 1e-6,
        rope_theta=rope.positive("rope_theta") or fields.positive("rope_theta") or 10_000.0,
        rope_scaling=_read_rope_scaling(fields, rope, context_window),
        attention_bias=fields.flag("attention_bias") or False,
        tied_head=fields.flag("tie_word_embeddings") or False,
        dtype=fields.text("dtype") or fields.text("torch_dtype") or "float32",
        eos_ids=eos_ids,
    )


def _check_supported(fields: Fields) -> None:
    if fields.text("model_type") != "llama":
        raise fields.refusal("model_type", 'only "llama" models are supported')
    # The earliest conversions spell it LLaMAForCausalLM.
    if fields.get("architectures") not in (None, [], ["LlamaForCausalLM"], ["LLaMAForCausalLM"]):
        raise fields.refusal("architectures", "only LlamaForCausalLM is supported")
    if fields.get("quantization_config"):
        raise fields.refusal(
            "quantization_config", "only bfloat16, float16 and float32 weights are supported"
        )
    if fields.text("hidden_act") not in (None, "silu", "swish"):
        raise fields.refusal("hidden_act", 'only "silu" is supported')
    if fields.flag("mlp_bias"):
        raise fields.refusal("mlp_bias", "only an MLP without biases is supported")


def _read_rope_scaling(fields: Fields, rope: Fields, context_window: int) -> RopeScaling | None:
    def factor(name: str) -> float:
        return rope.required(name, rope.positive(name))

    for name, value in rope.values.items():
        if isinstance(value, dict) and name.isidentifier():
            raise rope.refusal(name, "all layers must have the same RoPE")

    key = "type" if rope.get("rope_type") is None else "rope_type"
    match rope.text(key):
        case None | "default":
            return None
        case "linear":
            return LinearScaling(factor("factor"))
        case "llama3":
            low, high = factor("low_freq_factor"), factor("high_freq_factor")
            if high < low:
                raise rope.refusal("high_freq_factor", f"must be at least low_freq_factor ({low})")
            original = "original_max_position_embeddings"
            context = fields.integer(original) or rope.integer(original) or context_window
            return Llama3Scaling(factor("factor"), low, high, context)
        case _:
            raise rope.refusal(key, "only default, linear and llama3 RoPE are supported")


def read_generation_config(folder: Path) -> GenerationDefaults:
    """The file is optional. Its values have the same ranges as a request's."""
    path = folder / "generation_config.json"
    if not path.exists():
        return GenerationDefaults()
    fields = Fields(path, read_json(path))

    temperature = fields.number("temperature", 0, 100)
    top_p = fields.number("top_p", 0, 1)
    if top_p == 0:
        raise fields.refusal("top_p", "must be above 0")
    top_k = fields.integer("top_k", lowest=-1)  # some authors write -1 for off
    return GenerationDefaults(
        eos_ids=fields.token_ids("eos_token_id"),
        temperature=0.0 if fields.flag("do_sample") is False else temperature,
        top_p=top_p,
        top_k=0 if top_k == -1 else top_k,
        min_p=fields.number("min_p", 0, 1),
        repetition_penalty=fields.number("repetition_penalty", 0.01, 100),
    )
