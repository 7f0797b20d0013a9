"""Reads a quantization_config, and refuses by name whatever in it is not implemented.

Which modules are quantized, and by which of its schemes, is read from their tensors. So its lists
of modules are not needed, and none of a checkpoint's regular expressions is ever run.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pagewarden_engine.checkpoint.fields import Fields, quote
from pagewarden_engine.checkpoint.json_files import read_json
from pagewarden_engine.checkpoint.quantized.harmless_settings import HARMLESS
from pagewarden_engine.errors import StartupError

GPTQ_FILE = "quantize_config.json"  # where AutoGPTQ kept its settings, before config.json had them
INSTEAD = "Download the model as GGUF, GPTQ, AWQ, compressed-tensors or FP8, or unquantized"
SMALLEST_GROUP = 16

_OTHER_METHODS = {"exl2": "EXL2", "exl3": "EXL3", "bitsandbytes": "bitsandbytes", "mlx": "MLX"}
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


@dataclass(frozen=True, slots=True)
class Scheme:
    """One way in which a checkpoint's matrices may be stored."""

    bits: int
    group: int | None  # the inputs that share a scale, or None for all
    rows: int | None = 1  # the outputs that do
    float8: bool = False
    needs_zero_points: bool = False


@dataclass(frozen=True, slots=True)
class Quantization:
    method: str
    schemes: frozenset[Scheme]
    zeros_less_one: bool = False  # as GPTQ's first format stores them


def find_quantization(folder: Path) -> Quantization | None:
    whole = Fields(folder / "config.json", read_json(folder / "config.json"))
    found = read_quantization(whole) or read_quantization(whole.section("text_config"))
    if found is None and (path := folder / GPTQ_FILE).exists():
        return _read_method(Fields(path, read_json(path)).over({"quant_method": "gptq"}))
    return found


def read_quantization(fields: Fields) -> Quantization | None:
    if fields.get("quantization"):
        raise fields.refusal("quantization", _not_supported("MLX"))
    for name in ("quantization_config", "compression_config"):
        if fields.get(name):
            return _read_method(fields.section(name))
    return None


def _not_supported(method: str) -> str:
    return f"{method} weights are not supported. {INSTEAD}"


def _read_method(settings: Fields) -> Quantization:
    for name in ("load_in_4bit", "load_in_8bit"):
        if settings.get(name):
            raise settings.refusal(name, _not_supported("bitsandbytes"))
    method = (settings.text("quant_method") or "").lower()
    if method in _OTHER_METHODS:
        raise settings.refusal("quant_method", _not_supported(_OTHER_METHODS[method]))
    if method not in _METHODS:
        problem = f"only these are supported: {', '.join(_METHODS)}. {INSTEAD}"
        raise settings.refusal("quant_method", problem)
    return _METHODS[method](settings)


def _gptq(settings: Fields) -> Quantization:
    _refuse_others(settings, "gptq or awq", "bits group_size format checkpoint_format dynamic")
    forms = [
        _choice(settings, name, None, "gptq", "gptq_v2") for name in ("checkpoint_format", "format")
    ]
    schemes = {_integers(settings, 2, 3, 4, 8)}
    shared = {
        name: settings.get(name) for name in ("bits", "group_size") if name in settings.values
    }
    for override in _sections(settings, "dynamic"):
        _refuse_others(override, "gptq or awq", "bits group_size")
        schemes.add(_integers(override.over(shared), 2, 3, 4, 8))
    return Quantization("gptq", frozenset(schemes), (forms[0] or forms[1]) != "gptq_v2")


def _awq(settings: Fields) -> Quantization:
    _refuse_others(settings, "gptq or awq", "bits group_size version format checkpoint_format")
    for name in ("version", "format", "checkpoint_format"):
        _choice(settings, name, None, "gemm")
    if settings.get("backend") == "llm-awq":
        raise settings.refusal("backend", f"only AWQ's GEMM layout is supported. {INSTEAD}")
    return Quantization("awq", frozenset({_integers(settings.over({"bits": 4}), 4)}))


def _integers(settings: Fields, *bits: int) -> Scheme:
    _choice(settings, "pack_dtype", None, "int32")
    _choice(settings, "data_type", None, "int", "int_sym", "int_asym")
    return Scheme(_choice(settings, "bits", *bits), _group(settings.over({"group_size": 128})))


def _fp8(settings: Fields) -> Quantization:
    _refuse_others(settings, "fp8", "weight_block_size fmt expert_dtype")
    _choice(settings, "fmt", None, "e4m3")
    _choice(settings, "expert_dtype", None, "fp8")
    if settings.get("weight_block_size") is not None:
        reaches: list[tuple[int | None, int | None]] = [_block(settings, "weight_block_size")]
    else:
        reaches = [(None, None), (1, None), (128, 128)]  # the last is transformers' default
    schemes = (Scheme(8, group, rows, float8=True) for rows, group in reaches)
    return Quantization("fp8", frozenset(schemes))


def _compressed_tensors(settings: Fields) -> Quantization:
    _refuse_others(settings, "compressed-tensors", "config_groups format sparsity_config")
    # Any other keeps a mask. In this one, a pruned weight is a zero like any other.
    _choice(settings.section("sparsity_config"), "format", None, "dense")
    schemes = set()
    for group in _sections(settings, "config_groups"):
        _refuse_others(group, "a group", "weights format")
        if group.get("weights") is not None:
            _choice(settings, "format", *_COMPRESSED_FORMATS, "mixed-precision")
            _choice(group, "format", None, *_COMPRESSED_FORMATS)
            schemes.add(_compressed_scheme(group.section("weights")))
    return Quantization("compressed-tensors", frozenset(schemes))


def _compressed_scheme(weights: Fields) -> Scheme:
    _refuse_others(
        weights, "weights", "num_bits type symmetric strategy group_size block_structure"
    )
    float8 = _choice(weights, "type", None, "int", "float") == "float"
    bits = _choice(weights.over({"num_bits": 8}), "num_bits", *((8,) if float8 else (4, 8)))
    asymmetric = weights.flag("symmetric") is False
    if float8 and asymmetric:
        raise weights.refusal("symmetric", "FP8 weights with zero points are not supported")
    strategy = _choice(weights, "strategy", None, "tensor", "channel", "group", "block")
    if strategy == "block":
        rows, block = _block(weights, "block_structure")
        return Scheme(bits, block, rows, float8, asymmetric)
    by_tensor = strategy == "tensor" or (strategy is None and weights.get("group_size") is None)
    group = None if by_tensor or strategy == "channel" else _group(weights)
    return Scheme(bits, group, None if by_tensor else 1, float8, asymmetric)


def _mxfp4(settings: Fields) -> Quantization:
    _refuse_others(settings, "mxfp4", "")
    return Quantization("mxfp4", frozenset())


_METHODS: dict[str, Callable[[Fields], Quantization]] = {
    "gptq": _gptq,
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _fp8,
    "fbgemm_fp8": _fp8,
    "mxfp4": _mxfp4,
}


def _group(settings: Fields) -> int | None:
    size = settings.required("group_size", settings.integer("group_size", lowest=-1))
    if size == -1:
        return None
    if size == 0 or size % SMALLEST_GROUP:
        raise settings.refusal("group_size", f"must be -1 or a multiple of {SMALLEST_GROUP}")
    return size


def _block(settings: Fields, name: str) -> tuple[int, int]:
    match settings.get(name):
        case [int(rows), int(inputs)] if rows > 0 and inputs > 0 and inputs % SMALLEST_GROUP == 0:
            return rows, inputs
    raise settings.refusal(
        name, f"must be [outputs, inputs], the inputs a multiple of {SMALLEST_GROUP}"
    )


def _choice(settings: Fields, name: str, *supported: object) -> Any:
    value = settings.get(name)
    value = value.lower() if isinstance(value, str) else value
    if value not in supported or isinstance(value, float):
        names = ", ".join(str(each) for each in supported if each is not None)
        raise settings.refusal(name, f"only these are supported: {names}. {INSTEAD}")
    return value


def _sections(settings: Fields, name: str) -> Iterator[Fields]:
    """The objects within an object, whose names are the checkpoint's own text."""
    outer = settings.section(name)
    for key, value in outer.values.items():
        if not isinstance(value, dict):
            raise settings.refusal(name, "each of its values must be an object")
        yield Fields(outer.path, value, f"{outer.prefix}{quote(key)}.")


def _refuse_others(settings: Fields, place: str, read: str) -> None:
    known = {*read.split(), *HARMLESS[place].split()}
    for name, value in settings.values.items():
        if value and name not in known:
            shown = quote(name).strip('"')
            raise StartupError(
                f"{settings.path}: {settings.prefix}{shown} is {quote(value)}, but that setting is "
                f"not supported. {INSTEAD}."
            )
