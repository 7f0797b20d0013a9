"""Reads config.json and generation_config.json, as transformers 4 and 5 write them."""

import logging
from dataclasses import dataclass
from pathlib import Path

from pagewarden_engine.checkpoint.design import MOST_HEADS, MOST_LAYERS, Design, LayerDesign
from pagewarden_engine.checkpoint.families import FAMILIES, MULTIMODAL
from pagewarden_engine.checkpoint.families.family import Family, read_head_dim
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.foreign_settings import refuse_foreign_settings
from pagewarden_engine.checkpoint.json_files import read_json
from pagewarden_engine.checkpoint.quantized.settings import read_quantization
from pagewarden_engine.errors import StartupError

log = logging.getLogger(__name__)

ADAPTER_FILE = "adapter_config.json"

# Ways of decoding that a request has no default for, each with the value that turns it off.
_UNUSED_DECODING: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "stop_strings": [],
    "bad_words_ids": [],
    "sequence_bias": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


@dataclass(frozen=True, slots=True)
class ModelConfig:
    vocab_size: int  # the head's width, which may exceed the tokenizer's size
    context_window: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    design: Design
    tied_head: bool
    dtype: str  # as declared; each tensor's own type is in the weight files
    eos_ids: frozenset[int]

    @property
    def layers(self) -> int:
        return len(self.design.layers)

    def heads_of(self, layer: LayerDesign) -> tuple[int, int]:
        """Its kv_heads and head_dim."""
        return layer.kv_heads or self.kv_heads, layer.head_dim or self.head_dim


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
    if (folder / ADAPTER_FILE).exists():
        raise StartupError(
            f"{folder / ADAPTER_FILE} describes an adapter. Give --model its base model, and this "
            "as --adapter NAME=FOLDER_OR_HUB_NAME."
        )
    path = folder / "config.json"
    whole = Fields(path, read_json(path))
    family, fields = _find_family(whole)
    for place in (whole, fields):
        read_quantization(place)
        refuse_foreign_settings(place, family.defaults)
    if fields.get("rope_parameters") is None:  # for this one, null too means the default
        fields = fields.without("rope_parameters")
    fields = fields.over(family.defaults)

    hidden_size = fields.size("hidden_size")
    heads = fields.size("num_attention_heads", MOST_HEADS)
    kv_heads = fields.integer("num_key_value_heads") or heads
    if heads % kv_heads:
        raise fields.refusal("num_key_value_heads", f"must divide num_attention_heads ({heads})")
    head_dim = read_head_dim(fields)

    vocab_size = fields.size("vocab_size")
    for place in (whole, fields):
        if any(token >= vocab_size for token in place.token_ids("eos_token_id")):
            raise place.refusal("eos_token_id", f"must be below vocab_size ({vocab_size})")

    return ModelConfig(
        vocab_size=vocab_size,
        context_window=fields.size("max_position_embeddings"),
        hidden_size=hidden_size,
        intermediate_size=fields.size(family.mlp_size_name),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        norm_eps=fields.positive("rms_norm_eps") or 1e-6,
        design=family.read_design(fields, fields.size("num_hidden_layers", MOST_LAYERS)),
        tied_head=bool(whole.over(fields.values).flag("tie_word_embeddings")),
        dtype=whole.text("dtype") or whole.text("torch_dtype") or "float32",
        eos_ids=whole.token_ids("eos_token_id") | fields.token_ids("eos_token_id"),
    )


def _find_family(whole: Fields) -> tuple[Family, Fields]:
    """Also returns the fields of the text part."""
    # auto_map is not read: as in transformers, a type that is built in needs no remote code.
    kind, fields = whole.text("model_type") or "", whole
    if multimodal := MULTIMODAL.get(kind):
        fields, known = whole.section("text_config"), multimodal.text_types
        # Where only one type is possible, transformers does not read it either.
        kind = (len(known) > 1 and fields.text("model_type")) or known[0]
        if kind not in known:
            raise fields.refusal("model_type", f"only these are supported: {', '.join(known)}")
    elif kind not in FAMILIES:
        names = ", ".join([*(name for name in FAMILIES if not name.endswith("_text")), *MULTIMODAL])
        raise whole.refusal("model_type", f"only these are supported: {names}")
    family = FAMILIES[kind]
    architectures = (multimodal.architecture,) if multimodal else family.architectures
    if whole.get("architectures") not in (None, [], *([name] for name in architectures)):
        raise whole.refusal("architectures", f"only {architectures[0]} is supported")
    return family, fields


def read_generation_config(folder: Path) -> GenerationDefaults:
    """Its values have the same ranges as a request's."""
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"  # where older checkpoints keep them
    fields = Fields(path, read_json(path))
    if unused := [n for n, off in _UNUSED_DECODING.items() if fields.get(n) not in (None, off)]:
        log.warning("%s: these settings are not applied: %s.", path, ", ".join(unused))

    temperature = fields.number("temperature", 0, 100)
    top_p = fields.number("top_p", 0, 1)
    if top_p == 0:
        raise fields.refusal("top_p", "must be above 0")
    top_k = fields.integer("top_k", lowest=-1)  # some authors write -1 for off
    return GenerationDefaults(
        eos_ids=fields.token_ids("eos_token_id"),
        # Sampling is this API's default, so only an explicit false means greedy.
        temperature=0.0 if fields.flag("do_sample") is False else temperature,
        top_p=top_p,
        top_k=0 if top_k == -1 else top_k,
        min_p=fields.number("min_p", 0, 1),
        repetition_penalty=fields.number("repetition_penalty", 0.01, 100),
    )
