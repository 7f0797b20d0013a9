"""Settings that are not implemented, and tensors that are damaged, get one line."""

import json
import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from pagewarden_engine.checkpoint.folder import FolderCheckpoint
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.decoder import parameter_shapes
from pagewarden_engine.model.weights import Weights
from tests.engine.model.harness import edit_config, edit_tensors
from tests.support.quantized_folders import FOLDERS, NAMES, copy_folder

UP = "model.layers.0.mlp.up_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
AWQ = GPTQ | {"quant_method": "awq"}
INSTEAD = "Download the model as GGUF, GPTQ, AWQ"


def compressed(form="pack-quantized", **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32} | weights}
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": {"a": group}}


def load(folder):
    checkpoint = FolderCheckpoint(folder)
    weights = Weights(checkpoint)
    for name, shape in parameter_shapes(checkpoint.config).items():
        assert weights.floats(name, *shape).shape == shape


def assert_refused(folder, message, attempt=load):
    with pytest.raises(StartupError, match=message) as refusal:
        attempt(folder)
    assert str(refusal.value).isprintable()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "exl2", "bits": 4.25}, f"EXL2 weights are not supported. {INSTEAD}"),
        ({"quant_method": "exl3"}, f"EXL3 weights are not supported. {INSTEAD}"),
        ({"quant_method": "bitsandbytes"}, f"bitsandbytes weights are not supported. {INSTEAD}"),
        ({"load_in_8bit": True}, f"bitsandbytes weights are not supported. {INSTEAD}"),
        ({"quant_method": "aqlm"}, f'"aqlm", but only .*gptq, awq.*{INSTEAD}'),
        (GPTQ | {"bits": 5}, "bits is 5, but only these are supported: 2, 3, 4, 8"),
        (GPTQ | {"bits": 4.0}, "bits is 4.0"),
        (GPTQ | {"group_size": 24}, "group_size is 24.*multiple of 16"),
        (GPTQ | {"group_size": 0}, "group_size is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        (GPTQ | {"format": "gptq_p"}, 'format is "gptq_p"'),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format is true"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype"),
        (GPTQ | {"rotation": "hadamard"}, 'rotation is "hadamard", but that setting is not'),
        (GPTQ | {"adapter": {"name": "lora"}}, "adapter is"),
        (GPTQ | {"dynamic": {"a\nb": {"bits": 7}}}, r'dynamic."a\\nb".bits is 7'),
        (GPTQ | {"odd\nname": 1}, r"odd\\nname is 1"),
        (AWQ | {"version": "gemv"}, 'version is "gemv".*gemm'),
        (AWQ | {"backend": "llm-awq"}, "backend.*GEMM"),
        (AWQ | {"bits": 8}, "bits is 8"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, 'fmt is "e5m2"'),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, 'expert_dtype is "fp4"'),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        (compressed("nvfp4-pack-quantized"), 'format is "nvfp4-pack-quantized"'),
        (compressed("marlin-24"), 'format is "marlin-24"'),
        (compressed("dense"), 'format is "dense"'),
        (compressed(type="float"), "num_bits is 4, but only these are supported: 8"),
        (compressed(type="float", num_bits=8, symmetric=False), "symmetric is false"),
        (compressed(strategy="tensor_group"), 'strategy is "tensor_group"'),
        (compressed(dynamic=True), "weights.dynamic is true"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
    ],
)
def test_settings_are_refused_before_any_weights_are_needed(tmp_path, settings, message):
    (copy_folder("awq", tmp_path) / "model.safetensors").unlink()
    edit_config(tmp_path, quantization_config=settings)
    assert_refused(tmp_path, message, FolderCheckpoint)


def with_first(value):
    def change(tensor):
        changed = tensor.float()
        changed.view(-1)[0] = value
        return changed.to(tensor.dtype)

    return change


def missing(_):
    return None


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("gptq-act-order", "scales", missing, 'lacks the tensor ".*up_proj.scales"'),
        ("gptq-act-order", "qweight", missing, 'lacks the tensor ".*up_proj.qweight"'),
        ("gptq-act-order", "scales", lambda t: t[:1], r"scales \[1, 128\], which fit none"),
        ("gptq-act-order", "scales", with_first(np.inf), "scales.* not a finite number"),
        ("gptq-act-order", "qweight", torch.Tensor.float, "has type F32, but must be I32"),
        ("gptq-act-order", "qweight", torch.flatten, "qweight.* must be a matrix"),
        ("gptq-act-order", "qweight", lambda t: t[:0], "qweight.* must be a matrix"),
        ("gptq-act-order", "g_idx", lambda t: t[1:], r"g_idx.* must have \[64\]"),
        ("gptq-act-order", "g_idx", with_first(2**30), "g_idx.* 32 inputs in each group"),
        ("gptq-act-order", "g_idx", with_first(-1), "g_idx.* 32 inputs in each group"),
        ("gptq-act-order", "g_idx", torch.zeros_like, "g_idx.* 32 inputs in each group"),
        ("gptq-act-order", "bias", lambda _: torch.ones(128), "up_proj.bias.*no place"),
        ("gptq-act-order", "weight", lambda _: torch.ones(128, 64), "up_proj.weight.* in both"),
        ("awq", "qzeros", lambda t: t.T, r"qzeros.* must have \[2, 16\]"),
        ("awq", "g_idx", lambda _: torch.zeros(64), "g_idx.*no place"),
        ("w4a16-head", "weight_shape", lambda t: t * 2**40, "which fit none"),
        ("w4a16-head", "weight_shape", torch.neg, "weight_shape.* is no shape"),
        ("w4a16-head", "weight_shape", lambda t: t - torch.tensor([0, 1]), r"\[128, 63\], but"),
        ("w4a16-head", "weight_zero_point", lambda _: torch.full((128, 2), 8).char(), "fit 4 bits"),
        ("w4a16-zero-points-mixed", "weight_zero_point", missing, "lacks .*weight_zero_point"),
        ("w8a8", "weight_scale", missing, "lacks .*weight_scale"),
        ("w8a8", "weight", torch.Tensor.float, "has type F32, but must be F8_E4M3 or I8"),
        ("fp8-row", "weight", with_first(np.nan), "a weight that is not a number"),
        ("fp8-row", "weight", lambda t: t.view(torch.float8_e5m2), "has type F8_E5M2"),
        ("fp8-blocks", "weight_scale_inv", lambda t: t[1:], "which fit none"),
        ("awq", "q_invperm", lambda _: torch.ones(1), f"format of EXL2.*{INSTEAD}"),
        ("awq", "weight.absmax", lambda _: torch.ones(1), f"format of bitsandbytes.*{INSTEAD}"),
    ],
)
def test_a_damaged_tensor_is_named(tmp_path, name, part, change, message):
    changed = change(load_file(FOLDERS / name / "model.safetensors").get(f"{UP}.{part}"))
    changed = None if changed is None else changed.contiguous()
    edit_tensors(copy_folder(name, tmp_path), {f"{UP}.{part}": changed})
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "config.json has no quantization_config"),
        (GPTQ | {"bits": 8}, "which fit none"),
        (GPTQ | {"dynamic": {"up": {"group_size": 48}}}, "which fit more than one"),
        (AWQ, "qzeros.* must have"),
    ],
)
def test_settings_that_are_not_the_tensors_own(tmp_path, settings, message):
    edit_config(copy_folder("gptq-act-order", tmp_path), quantization_config=settings)
    assert_refused(tmp_path, message)


def test_exl2_is_known_by_its_file(tmp_path):
    edit_config(copy_folder("awq", tmp_path), quantization_config=None)
    (tmp_path / "model.safetensors").rename(tmp_path / "output.safetensors")
    assert_refused(tmp_path, f"EXL2.*{INSTEAD}", FolderCheckpoint)


ODD_VALUES = [None, True, -1, 0, 3, 16, 2**31 - 16, 2**70, 0.5, "", "a\n", [], [0, 16], {"a": 1}]
TYPES = [torch.int8, torch.uint8, torch.int32, torch.int64, torch.float16, torch.float8_e4m3fn]


def damage_settings(chance, place):
    key = chance.choice(sorted(place))
    if isinstance(place[key], dict) and place[key] and chance.random() < 0.8:
        damage_settings(chance, place[key])
    else:
        place[key] = chance.choice(ODD_VALUES)


def damage_tensors(chance, tensors):
    key = chance.choice(sorted(key for key in tensors if "_proj." in key))
    tensor = tensors.pop(key)
    shape, kind = list(tensor.shape), tensor.dtype
    match chance.randrange(6):
        case 0:
            return
        case 1:
            kind = chance.choice(TYPES)
        case 2:
            shape = [chance.choice([0, 1, 2, 3, size - 1, size, 2 * size]) for size in shape]
        case 3:
            shape = chance.choice([[], shape[1:], shape[::-1], [*shape, 1]])
        case 4:
            key = key.rpartition(".")[0] + chance.choice([".bias", ".weight", ".weight_g_idx", "."])
    tensors[key] = torch.empty(shape, dtype=kind)
    if data := bytearray(chance.randbytes(tensors[key].nbytes)):
        tensors[key] = torch.frombuffer(data, dtype=kind).reshape(shape)


@pytest.mark.parametrize("name", NAMES)
@np.errstate(all="ignore")  # random scales overflow
def test_random_damage_loads_or_is_one_line(tmp_path, name):
    chance, refusals = random.Random(name), []
    text = (FOLDERS / name / "config.json").read_text()
    whole = load_file(FOLDERS / name / "model.safetensors")
    for trial in range(60):
        config, tensors = json.loads(text), dict(whole)
        if trial % 3:
            damage_tensors(chance, tensors)
        else:
            damage_settings(chance, config["quantization_config"])
        (tmp_path / "config.json").write_text(json.dumps(config))
        save_file(tensors, tmp_path / "model.safetensors")
        try:
            load(tmp_path)
        except StartupError as error:
            refusals.append(str(error))
    assert len(refusals) > 20
    assert all(line.isprintable() and len(line) < 600 for line in refusals)
