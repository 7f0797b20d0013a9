"""Checkpoints of a given shape with random bfloat16 weights, for where there is no model."""

import json
import math
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.harness.errors import BenchmarkError
from pagewarden_engine.checkpoint.config import read_model_config
from pagewarden_engine.checkpoint.shards import INDEX_FILE
from pagewarden_engine.model.decoder import parameter_shapes

SHAPES: dict[str, dict[str, int]] = {
    "llama-3-8b": {
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "mistral-7b": {
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "llama-3.2-1b": {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "tiny": {
        "vocab_size": 1024,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    },
}
FINAL_GAIN = 4  # the last norm spreads the logits, so that few tokens are likely, as when trained
_COMMON = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500_000.0,
    "tie_word_embeddings": False,
}


def write_config(folder: Path, shape: str) -> dict[str, tuple[int, ...]]:
    """Returns the sizes of the tensors that it calls for."""
    (folder / "config.json").write_text(json.dumps(_COMMON | SHAPES[shape]))
    return parameter_shapes(read_model_config(folder))


def write_random_checkpoint(folder: Path, shape: str, device: str) -> None:
    """Draws the weights on the device. Each has a file, so the host holds only one at a time."""
    sizes = write_config(folder, shape)
    total = sum(map(math.prod, sizes.values())) * torch.bfloat16.itemsize
    if total > (free := shutil.disk_usage(folder).free):
        raise BenchmarkError(
            f"The weights take {total / 1e9:.1f} GB, and {folder.parent} has {free / 1e9:.1f} GB "
            "free. Set TMPDIR to a folder with room."
        )

    torch.manual_seed(0)
    files = {name: f"{name}.safetensors" for name in sizes}
    for name, size in sizes.items():
        gain = FINAL_GAIN if name == "model.norm.weight" else 1
        weight = torch.full(size, gain, dtype=torch.bfloat16, device=device)
        if weight.ndim == 2:
            weight.normal_(std=size[1] ** -0.5)  # keeps activations near unit size
        save_file({name: weight.cpu()}, folder / files[name], metadata={"format": "pt"})
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX_FILE).write_text(json.dumps(index))
