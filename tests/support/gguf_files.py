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

_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
}
_PERMUTED = {"llama", "granite", "smollm3"}
_SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "head_dim": "attention.key_length",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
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
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    settings = {key: config[name] for name, key in _SETTINGS.items() if config.get(name)}
    tensors = _tensors(folder, config, architecture)

    ropes = config["rope_parameters"]
    rope = ropes.get("full_attention", ropes)
    settings["rope.freq_base"] = float(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _llama3_factors(rope, config["head_dim"])
    if architecture == "gemma3":
        settings["rope.freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
        settings["attention.sliding_window"] = config["sliding_window"]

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


def _tensors(folder, config, architecture):
    from safetensors.torch import load_file

    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors, experts = {}, {}
    for shard in folder.glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            array, parts = tensor.float().numpy(), name.split(".")
            if architecture in _PERMUTED and parts[-2] in heads:
                halves = array.reshape(heads[parts[-2]], 2, -1, *array.shape[1:])
                array = halves.swapaxes(1, 2).reshape(array.shape)
            if architecture == "gemma3" and name.endswith("norm.weight"):
                array = array + 1
            if "experts" in parts:
                role = {"w1": "gate", "w3": "up", "w2": "down"}.get(parts[-2], parts[-2])
                stack = f"blk.{parts[2]}.ffn_{role.removesuffix('_proj')}_exps.weight"
                experts.setdefault(stack, {})[int(parts[-3])] = array
            else:
                tensors[names.get_name(name, try_suffixes=[".weight", ".bias"])] = array
    for stack, each in experts.items():
        tensors[stack] = np.stack([each[index] for index in sorted(each)])
    return tensors


def _llama3_factors(rope, head_dim):
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_dim, 2) / head_dim)
    turns = rope["original_max_position_embeddings"] / wavelengths
    ends = rope["low_freq_factor"], rope["high_freq_factor"]
    return (1 / np.interp(turns, ends, [1 / rope["factor"], 1])).astype(np.float32)
