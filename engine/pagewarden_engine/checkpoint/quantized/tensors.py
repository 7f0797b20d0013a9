"""Finds the quantized matrices among a checkpoint's tensors."""

from collections.abc import Iterable
from pathlib import Path

from pagewarden_engine.checkpoint.design import Design
from pagewarden_engine.checkpoint.quantized.by_input import awq_matrix, gptq_matrix
from pagewarden_engine.checkpoint.quantized.by_output import scaled_matrix
from pagewarden_engine.checkpoint.quantized.module import Module
from pagewarden_engine.checkpoint.quantized.settings import INSTEAD, Quantization
from pagewarden_engine.checkpoint.safetensors_files import FLOAT_FORMATS, FileTensor
from pagewarden_engine.checkpoint.stored import Reader, StoredTensor

_FORMATS = {
    "gptq": gptq_matrix,
    "awq": awq_matrix,
    "compressed-tensors": scaled_matrix,
    "fp8": scaled_matrix,
}
# These tell other programs how to round activations, keys and values. The back ends have their own
# ways, which need no calibration.
_ROUNDING = {"activation_scale", "input_scale_ub"} | {
    f"{rounded}_{factor}"
    for rounded in ("input", "output", "q", "k", "v", "kv", "prob")
    for factor in ("scale", "zero_point")
}
# Tensors that give away a format, for when config.json does not name it.
_OTHER_FORMATS = {
    "q_invperm": "EXL2",
    "trellis": "EXL3",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "biases": "MLX",
}
_CODES = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")


def split_quantized(
    folder: Path, tensors: list[FileTensor], quantization: Quantization | None, design: Design
) -> tuple[dict[str, StoredTensor], list[FileTensor]]:
    """The quantized matrices, by their names before quantization, and the other tensors."""
    _refuse_unnamed_formats(tensors, quantization)
    if quantization is None or quantization.method == "mxfp4":  # that is only for stacked experts
        return {}, tensors
    modules: dict[str, Module] = {}
    for tensor in tensors:
        if tensor.part not in _ROUNDING:
            name = tensor.name.removesuffix(tensor.part)
            modules.setdefault(name, Module(name[:-1], folder, {})).parts[tensor.part] = tensor

    matrices = {}
    for module in modules.values():
        if matrix := _FORMATS[quantization.method](module, quantization):
            matrices[f"{module.name}.weight"] = matrix
            if _has_idle_bias(module, matrix, design):
                del module.parts["bias"]
    return matrices, [tensor for module in modules.values() for tensor in module.parts.values()]


def _refuse_unnamed_formats(
    tensors: Iterable[FileTensor], quantization: Quantization | None
) -> None:
    for tensor in tensors:
        if other := _OTHER_FORMATS.get(tensor.part):
            raise tensor.refusal(f"is in the format of {other}, which is not supported. {INSTEAD}")
        if tensor.part in _CODES and quantization is None:
            raise tensor.refusal(
                "is of a quantized matrix, but config.json has no quantization_config"
            )


def _has_idle_bias(module: Module, matrix: StoredTensor, design: Design) -> bool:
    """AutoGPTQ gives every matrix a bias, which is all zeros where the model has none."""
    kind, bias = module.name.rpartition(".")[2], module.parts.get("bias")
    if kind in ("q_proj", "k_proj", "v_proj") and design.qkv_bias:
        return False
    if kind == "o_proj" and design.output_bias:
        return False
    if bias is None or bias.type not in FLOAT_FORMATS or bias.shape != matrix.shape[:1]:
        return False
    return not bias.read(Reader()).any()
