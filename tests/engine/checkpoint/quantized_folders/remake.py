"""Has each format's own tools write the folders beside this file, and unpack them again.

    python -m tests.engine.checkpoint.quantized_folders.remake [NAME...]

It needs an environment of its own, with this project and llmcompressor 0.15.0, compressed-tensors
0.20.1, auto-round 0.16.1, gptqmodel 7.7.0 and autoawq 0.2.9. No GPU is needed, but on a machine
with two cores gptqmodel needs GPTQMODEL_CPU_WORKERS=2.

digests.json has a digest of each matrix as the library dequantizes it. The library is given its
scales as float32, so that it rounds no product to 16 bits.
"""

import json
import runpy
import shutil
import sys
import tempfile
from functools import partial
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import TOKENIZER_SIZE, write_tiny_checkpoint
from tests.support.quantized_folders import FOLDERS, digest

SMALL = {"vocab_size": 64, "num_hidden_layers": 1, "intermediate_size": 128}
SERVED = {"vocab_size": TOKENIZER_SIZE}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 3, "intermediate_size": 64}
QWEN_MIXTURE = {
    "model_type": "qwen3_moe",
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}


def calibration():
    return torch.randint(64, (8, 64), generator=torch.Generator().manual_seed(0))


def gptqmodel(source, out, **settings):
    from gptqmodel import GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, pack_impl="original", **settings)
    model = GPTQModel.load(str(source), config)
    rows = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in calibration()]
    model.quantize(rows, backend="torch")
    model.save(str(out))


def auto_round(source, out, form, **settings):
    from auto_round import AutoRound

    model = AutoModelForCausalLM.from_pretrained(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    rounder = AutoRound(model, tokenizer, iters=0, disable_opt_rtn=True, **settings)
    rounder.quantize_and_save(str(out), format=form)


def llmcompressor(source, out, weights, inputs=None, ignore=("lm_head",), cache=None, also=None):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {"most": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    recipe = QuantizationModifier(
        config_groups=groups | (also or {}), ignore=list(ignore), kv_cache_scheme=cache
    )
    ids = calibration()
    data = Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    model = AutoModelForCausalLM.from_pretrained(source)
    oneshot(model=model, recipe=recipe, dataset=data if cache else None)
    model.save_pretrained(out, save_compressed=True)


def transformers_fp8(source, out, block):
    """Its quantizer insists on a GPU, but the step that converts a tensor does not."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    settings = FineGrainedFP8Config(weight_block_size=block)
    tensors = load_file(source / "model.safetensors")
    matrices = {name: tensor for name, tensor in tensors.items() if "_proj.weight" in name}
    tensors |= Fp8Quantize(SimpleNamespace(quantization_config=settings)).convert(matrices)
    config = json.loads((source / "config.json").read_text())
    out.mkdir()
    save_file(tensors, out / "model.safetensors")
    config["quantization_config"] = settings.to_dict()
    (out / "config.json").write_text(json.dumps(config))


def unpack_gptq(settings, module, parts):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import dynamic_get
    from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module

    own = settings | (dynamic_get(settings.get("dynamic"), module) or {})
    shape = len(parts["g_idx"]), parts["scales"].shape[1]
    layer = TorchLinear(own["bits"], own["group_size"], own["sym"], own["desc_act"], *shape)
    for name in ("qweight", "qzeros", "scales", "g_idx"):
        setattr(layer, name, parts[name])
    if settings.get("checkpoint_format") != "gptq_v2":
        convert_gptq_v1_to_v2_format_module(layer, own["bits"], torch.int32)
    return super(TorchLinear, layer).dequantize_weight().T


def unpack_awq(settings, module, parts):
    # The package as a whole cannot be imported beside transformers 5.
    library = runpy.run_path(distribution("autoawq").locate_file("awq/utils/packing_utils.py"))
    stored = (parts[name] for name in ("qweight", "qzeros", "scales"))
    return library["dequantize_gemm"](*stored, settings["bits"], settings["group_size"]).T


def unpack_compressed(settings, module, parts):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.utils.match import match_name

    groups = settings["config_groups"].values()
    named = [each for each in groups if any(match_name(module, t) for t in each["targets"])]
    [group] = named or [each for each in groups if each["targets"] == ["Linear"]]
    compressor = BaseCompressor.get_value_from_registry(group["format"])
    return compressor.decompress(parts, QuantizationScheme(**group))["weight"]


def unpack_fp8(settings, module, parts):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    return Fp8Dequantize(None).convert(parts, "weight")["weight"]


UNPACKERS = {
    "gptq": unpack_gptq,
    "awq": unpack_awq,
    "compressed-tensors": unpack_compressed,
    "fp8": unpack_fp8,
}


def library_digests(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    modules = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        module, _, part = name.rpartition(".")
        modules.setdefault(module, {})[part] = tensor.float() if "scale" in part else tensor
    unpack = partial(UNPACKERS[settings["quant_method"]], settings)
    return {
        f"{module}.weight": digest(unpack(module, parts).numpy())
        for module, parts in sorted(modules.items())
        if parts.keys() & {"scales", "weight_scale", "weight_scale_inv"}
    }


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
INT8 = {"num_bits": 8, "strategy": "channel"}
FP8 = {"num_bits": 8, "type": "float"}
BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
ACT_ORDER = {"desc_act": True, "act_group_aware": False}
MIXED = {r"+:.*down_proj": {"bits": 8, "group_size": 64}, r"-:.*k_proj": {}}

# Each folder's model, its writer, and the writer's settings.
CASES = {
    "gptq-act-order": (SERVED, gptqmodel, {"bits": 4, "group_size": 32, "sym": False, **ACT_ORDER}),
    "gptq-v2-3-bits": (
        {"intermediate_size": 160},  # so that the last group is short
        gptqmodel,
        {"bits": 3, "group_size": 64, "sym": False, "format": "gptq_v2", **ACT_ORDER},
    ),
    "gptq-2-bits-mixed": (
        {},
        gptqmodel,
        {"bits": 2, "group_size": 16, "sym": False, "dynamic": MIXED},
    ),
    "gptq-3-bits": ({}, auto_round, {"form": "auto_gptq", "bits": 3, "group_size": 32}),
    "gptq-8-bits-head": (
        {"model_type": "qwen2"},
        auto_round,
        {"form": "auto_gptq", "bits": 8, "group_size": -1, "quant_lm_head": True},
    ),
    "gptq-mixture": (MIXTRAL, gptqmodel, {"bits": 4, "group_size": 32}),
    "awq": (
        {"model_type": "qwen2"},
        auto_round,
        {"form": "auto_awq", "bits": 4, "group_size": 32, "sym": False},
    ),
    "w4a16-head": ({}, llmcompressor, {"weights": INT4, "ignore": ["re:.*v_proj"]}),
    "w4a16-zero-points-mixed": (
        {},
        llmcompressor,
        {
            "weights": INT4 | {"symmetric": False},
            "also": {
                "wide": {"targets": ["re:.*down_proj"], "weights": INT8 | {"symmetric": False}}
            },
        },
    ),
    "w8a16-mixture": (
        QWEN_MIXTURE,
        llmcompressor,
        {"weights": INT8, "ignore": ["lm_head", "re:.*mlp.gate$"]},
    ),
    "w8a8": ({}, llmcompressor, {"weights": INT8, "inputs": BY_TOKEN}),
    "fp8-tensor-static": (SERVED, llmcompressor, {"weights": FP8, "inputs": FP8, "cache": FP8}),
    "fp8-row": (
        {},
        llmcompressor,
        {"weights": FP8 | {"strategy": "channel"}, "inputs": BY_TOKEN | FP8},
    ),
    "fp8-short-blocks": (
        {"intermediate_size": 80},
        llmcompressor,
        {
            "weights": FP8 | {"strategy": "block", "block_structure": [24, 32]},
            "inputs": BY_TOKEN | FP8,
        },
    ),
    "fp8-blocks": ({}, transformers_fp8, {"block": [32, 16]}),
}


def remake(name, scratch):
    model, write, settings = CASES[name]
    write(write_tiny_checkpoint(scratch / "source", **SMALL | model), scratch / "out", **settings)
    [weights] = (scratch / "out").rglob("*.safetensors")
    folder = FOLDERS / name
    folder.mkdir(exist_ok=True)
    shutil.copy(weights.with_name("config.json"), folder)
    shutil.copyfile(weights, folder / "model.safetensors")
    (folder / "digests.json").write_text(json.dumps(library_digests(folder), indent=0) + "\n")


if __name__ == "__main__":
    for case in sys.argv[1:] or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            remake(case, Path(scratch))
