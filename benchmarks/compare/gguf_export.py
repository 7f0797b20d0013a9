"""Writes a Llama checkpoint's weights as a GGUF file, for the servers that read nothing else."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.errors import BenchmarkError


def cached_gguf(checkpoint: Checkpoint, kind: str = "F16") -> Path:
    """Returns the checkpoint's GGUF in the user's cache folder, and writes it if it is missing."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pagewarden"
    sources = [*checkpoint.shards, checkpoint.folder / "tokenizer.json"]
    stamps = [(file.resolve(), file.stat().st_size, file.stat().st_mtime_ns) for file in sources]
    # This file's own text is in the key, so that a change here retires what it wrote before.
    key = hashlib.sha256(repr((stamps, checkpoint.config)).encode() + Path(__file__).read_bytes())
    path = folder / f"{key.hexdigest()[:16]}-{kind.lower()}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            partial = Path(scratch) / path.name
            write_gguf(checkpoint, partial, kind)
            partial.replace(path)
    return path


def interleave_rotary_pairs(weight: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """Within a head, transformers rotates row i with row i + half, and llama.cpp with the next."""
    halves = weight.reshape(heads, 2, -1, weight.shape[1])  # [head, half, pair, input]
    return halves.swapaxes(1, 2).reshape(weight.shape)


def write_gguf(checkpoint: Checkpoint, path: Path, kind: str, splitter: str = "default") -> None:
    """The kind is F16, BF16, Q8_0 or Q4_0. The splitter is the pre-tokenizer's name."""
    writer = describe(checkpoint, path, kind, splitter)
    _add_weights(writer, checkpoint, kind)
    finish(writer)


def describe(checkpoint: Checkpoint, path: Path, kind: str, splitter: str) -> gguf.GGUFWriter:
    """A writer that has been given everything but the tensors."""
    writer = begin(checkpoint, path, "llama", kind, splitter)
    _add_architecture(writer, checkpoint)
    return writer


def begin(
    checkpoint: Checkpoint, path: Path, architecture: str, kind: str, splitter: str
) -> gguf.GGUFWriter:
    """A writer that has been given the vocabulary, and none of the architecture's settings."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_vocabulary(writer, checkpoint, splitter)
    return writer


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tensor_name(name: str, layers: int) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    if (found := names.get_name(name, try_suffixes=[".weight"])) is None:
        raise BenchmarkError(f"The tensor {name} cannot be written as GGUF.")
    return found


def _add_architecture(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    config = checkpoint.config
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    if (config["model_type"], rope_type) != ("llama", "default"):
        raise BenchmarkError(
            "Only a llama model with default RoPE can be written as GGUF. "
            f"This is {config['model_type']} with {rope_type} RoPE."
        )
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(checkpoint.layers)
    writer.add_head_count(checkpoint.heads)
    writer.add_head_count_kv(checkpoint.kv_heads)
    writer.add_key_length(checkpoint.head_size)
    writer.add_value_length(checkpoint.head_size)
    writer.add_rope_dimension_count(checkpoint.head_size)
    writer.add_rope_freq_base(rope.get("rope_theta", config.get("rope_theta", 10_000)))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_vocabulary(writer: gguf.GGUFWriter, checkpoint: Checkpoint, splitter: str) -> None:
    """Prompts arrive as ids, but llama-server needs this to stream text, as pagewarden does."""
    tokenizer = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())
    if (tokenizer.get("decoder") or {}).get("type") != "ByteLevel":
        raise BenchmarkError("Only a byte-level BPE tokenizer can be written as GGUF.")
    entries = {
        token: (text, gguf.TokenType.NORMAL) for text, token in tokenizer["model"]["vocab"].items()
    }
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        entries[added["id"]] = (added["content"], kind)
    vocabulary = [
        entries.get(token, (f"[unused {token}]", gguf.TokenType.UNUSED))
        for token in range(checkpoint.config["vocab_size"])
    ]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list([text for text, _ in vocabulary])
    writer.add_token_types([kind for _, kind in vocabulary])
    gguf.SpecialVocab(checkpoint.folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _add_weights(writer: gguf.GGUFWriter, checkpoint: Checkpoint, kind: str) -> None:
    for shard in checkpoint.shards:
        with safe_open(shard, framework="pt") as tensors:  # numpy has no bfloat16
            for name in tensors.keys():  # noqa: SIM118 (it is not iterable)
                weight = tensors.get_tensor(name).float().numpy()
                if name.endswith("q_proj.weight"):
                    weight = interleave_rotary_pairs(weight, checkpoint.heads)
                elif name.endswith("k_proj.weight"):
                    weight = interleave_rotary_pairs(weight, checkpoint.kv_heads)
                _add_tensor(writer, tensor_name(name, checkpoint.layers), weight, kind)


def _add_tensor(writer: gguf.GGUFWriter, name: str, weight: NDArray[np.float32], kind: str) -> None:
    if weight.ndim == 1:  # llama.cpp takes the norms' vectors in float32 only
        kind = "F32"
    elif kind == "Q4_0" and not name.startswith("blk."):
        kind = "Q8_0"  # as --quantize int4 keeps the vocabulary
    element = gguf.GGMLQuantizationType[kind]
    try:
        writer.add_tensor(name, gguf.quantize(weight, element), raw_dtype=element)
    except gguf.QuantError:
        raise BenchmarkError(
            f"{kind} needs rows that are a multiple of 32 long, and {name} has {weight.shape[1]}."
        ) from None
