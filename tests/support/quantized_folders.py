"""Tiny checkpoints that each format's own tools wrote, and what those tools read back from them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from pagewarden_engine.checkpoint.folder import FolderCheckpoint
from pagewarden_engine.checkpoint.stored import Reader

FOLDERS = Path(__file__).parents[1] / "engine/checkpoint/quantized_folders"
NAMES = sorted(path.parent.name for path in FOLDERS.glob("*/digests.json"))


def digest(floats):
    positive_zeros = np.ascontiguousarray(floats, np.float32) + 0
    return hashlib.sha256(str(floats.shape).encode() + positive_zeros.tobytes()).hexdigest()[:12]


def copy_folder(name, destination):
    return Path(shutil.copytree(FOLDERS / name, destination, dirs_exist_ok=True))


def weights_of(folder):
    """By the module and kind that the file gives each, such as lm_head.weight."""
    weights = {}
    for name, tensor in FolderCheckpoint(folder).tensors().items():
        stored = f"{tensor.name.rpartition('.')[0]}.{name.rpartition('.')[2]}"
        weights[stored] = tensor.read(Reader(), 0, tensor.shape[0])
    return weights


def digests_of(folder):
    weights = weights_of(folder).items()
    return {name: digest(weight.floats()) for name, weight in weights if weight.coding}


def library_digests(name):
    return json.loads((FOLDERS / name / "digests.json").read_text())


def with_mixtrals_names(tensors):
    """Today's quantizers name its experts as Qwen's are named. Earlier ones kept its own names."""
    names = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    return {
        ".".join(names.get(word, word) for word in key.split(".")): tensor
        for key, tensor in tensors.items()
    }


def float32_model(name, scratch):
    """transformers' model of the weights that the format's own library unpacks."""
    assert digests_of(FOLDERS / name) == library_digests(name)
    weights = weights_of(FOLDERS / name).items()
    tensors = {key: torch.from_numpy(weight.floats()).contiguous() for key, weight in weights}
    config = json.loads((FOLDERS / name / "config.json").read_text())
    del config["quantization_config"]
    if config["model_type"] == "mixtral":
        tensors = with_mixtrals_names(tensors)
    scratch.mkdir(exist_ok=True)
    save_file(tensors, scratch / "model.safetensors")
    (scratch / "config.json").write_text(json.dumps(config))
    return AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32)
