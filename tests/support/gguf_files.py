"""Writes checkpoints as GGUF with the `gguf` package, laid out as llama.cpp's converter does."""

import json
from dataclasses import dataclass

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Element
from gguf import TokenType

from benchmarks.compare.synthetic import random_blocks
from tests.support.checkpoints import write_tiny_checkpoint
from tests.support.families import write_family
from tests.support.gguf_conversion import convert_settings, convert_tensors

# Three value heads to a key head, so that the converter's order is not its own inverse.
_SIX_VALUE_HEADS = {"linear_num_value_heads": 6}
_LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.0, 1.25, 1.5, 2.0, 2.5],
    "long_factor": [1.0, 1.5, 3.0, 6.0, 12.0, 24.0],
}
# GGUF has no room for some settings of the tiny models, so they get those of real ones.
GGUF_FAMILIES = {
    "llama2": {},
    "llama3": {},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {},
    "granite": {},
    "smollm3": {"num_hidden_layers": 4, "no_rope_layer_interval": 4},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": []},
    "gemma3": {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "query_pre_attn_scalar": 24,
    },
    "qwen3_5": _SIX_VALUE_HEADS,
    "qwen3_5_moe": _SIX_VALUE_HEADS,
    "qwen3_next": _SIX_VALUE_HEADS,
    "gemma4": {},
    "gemma4_moe": {},
    "gpt_oss": {"seed": 1},  # with 0, two experts all but tie on a token of the tests' chat
    "phi3": {"rope_parameters": _LONG_ROPE},
    "ministral3": {},
    "gemma2": {"query_pre_attn_scalar": 24, "tie_word_embeddings": True},
}


@dataclass
class GgufModel:
    metadata: dict
    tensors: dict  # of float32 arrays, or of (bytes, type)

    def changed(self, metadata=None, tensors=None):
        """A copy. None removes an entry."""
        merged = self.metadata | (metadata or {}), self.tensors | (tensors or {})
        return GgufModel(*({k: v for k, v in each.items() if v is not None} for each in merged))

    def write(self, path, **options):
        """Returns the file, or its first part."""
        metadata = dict(self.metadata)
        writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
        for key, value in metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            data, element = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, data, raw_dtype=element)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def write_gguf_family(folder, family, **overrides):
    """A folder that GGUF can describe whole."""
    return write_family(folder, family, **GGUF_FAMILIES[family] | overrides)


def convert(folder, splitter="gpt-2"):
    """A checkpoint with a byte-level tokenizer, in float32."""
    config = json.loads((folder / "config.json").read_text())
    architecture, settings = convert_settings(config)
    tensors = convert_tensors(folder, config, architecture)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    spec = json.loads((folder / "tokenizer.json").read_text())
    metadata |= byte_level_metadata(spec, splitter, config["vocab_size"])
    metadata |= {f"tokenizer.ggml.{key}": config[key] for key in ("bos_token_id", "eos_token_id")}
    metadata["tokenizer.chat_template"] = (folder / "chat_template.jinja").read_text()
    return GgufModel({"general.architecture": architecture} | metadata, tensors)


def byte_level_metadata(spec, splitter, size=None):
    """From the contents of a tokenizer.json."""
    merges = [each if isinstance(each, str) else " ".join(each) for each in spec["model"]["merges"]]
    keys = {"model": "gpt2", "pre": splitter, "merges": merges}
    return token_metadata(spec, size) | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}


def token_metadata(spec, size=None):
    known = {token: (text, TokenType.NORMAL) for text, token in spec["model"]["vocab"].items()}
    for added in spec["added_tokens"]:
        kind = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
        known[added["id"]] = added["content"], kind
    ids = range(size or max(known) + 1)
    tokens = [known.get(token) or (f"[PAD{token}]", TokenType.UNUSED) for token in ids]
    return {
        "tokenizer.ggml.tokens": [text for text, _ in tokens],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in tokens],
    }


def write_q4_k_m(folder, seed=0, **overrides):
    """A tiny Llama of random blocks, in that mix of types. Returns the file."""
    sizes = {"hidden_size": 256, "intermediate_size": 256}
    model = convert(write_tiny_checkpoint(folder, **sizes | overrides))
    rng = np.random.default_rng(seed)
    for name, tensor in model.tensors.items():
        if tensor.ndim == 2:
            finer = name.startswith(("output", "blk.1.attn_v", "blk.1.ffn_down"))
            element = Element.Q6_K if finer else Element.Q4_K
            model.tensors[name] = random_blocks(rng, element, *tensor.shape), element
    return model.write(folder / "tiny-Q4_K_M.gguf")
