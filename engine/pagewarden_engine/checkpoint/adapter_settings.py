"""Reads adapter_config.json, and refuses by name whatever in it is not plain LoRA.

Which modules are adapted is read from the tensors, so its lists of modules are not needed.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pagewarden_engine.checkpoint.config import ADAPTER_FILE
from pagewarden_engine.checkpoint.fields import Fields, quote
from pagewarden_engine.checkpoint.json_files import read_json
from pagewarden_engine.errors import StartupError

Value = TypeVar("Value")

MERGE = "Merge it into its model with peft's merge_and_unload, and serve the result"

_READ = {"peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "bias"}
_HARMLESS = {
    # Where it came from
    *("auto_mapping", "base_model_name_or_path", "peft_version", "revision", "task_type"),
    # Which modules it adapts
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("ensure_weight_tying", "fan_in_fan_out"),
    # How it was trained
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "runtime_config"),
    *("merge_weights", "init_lora_weights", "astra_config", "corda_config"),
    *("eva_config", "loftq_config", "lora_ga_config"),
}
_UNSUPPORTED = {
    "use_dora": "DoRA is",
    "modules_to_save": "modules that were trained whole are",
    "lora_bias": "trained biases are",
    "trainable_token_indices": "trainable tokens are",
    "alora_invocation_tokens": "activated LoRA is",
    "layer_replication": "layer replication is",
    "target_parameters": "adapters of bare parameters, such as stacked experts, are",
    "use_qalora": "QA-LoRA is",
}
# The others, such as PiSSA, take their first weights out of the base's.
_STARTS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_LARGEST_ALPHA = 1e9


@dataclass(frozen=True, slots=True)
class Scaling:
    """A module takes the value of the first pattern that matches its name, or else the default."""

    rank: int
    alpha: float
    rank_patterns: dict[re.Pattern[str], int]
    alpha_patterns: dict[re.Pattern[str], float]
    is_rank_stabilized: bool

    def rank_of(self, module: str) -> int:
        return _first_match(self.rank_patterns, module, self.rank)

    def factor_of(self, module: str) -> float:
        alpha, rank = _first_match(self.alpha_patterns, module, self.alpha), self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank)


def read_scaling(folder: Path) -> Scaling:
    path = folder / ADAPTER_FILE
    if not path.exists():
        raise StartupError(f"{folder} has no {ADAPTER_FILE}, so it is not a PEFT adapter.")
    fields = Fields(path, read_json(path)).over({"r": 8, "lora_alpha": 8})
    _refuse_other_arithmetic(fields)
    return Scaling(
        rank=fields.size("r"),
        alpha=_alpha(fields, "lora_alpha"),
        rank_patterns=_patterns(fields.section("rank_pattern"), Fields.size),
        alpha_patterns=_patterns(fields.section("alpha_pattern"), _alpha),
        is_rank_stabilized=fields.flag("use_rslora") or False,
    )


def _refuse_other_arithmetic(fields: Fields) -> None:
    if fields.get("peft_type") != "LORA":
        raise fields.refusal("peft_type", "only LORA is supported")
    if fields.get("bias") not in (None, "none"):
        raise fields.refusal("bias", f"trained biases are not supported. {MERGE}")
    if fields.get("init_lora_weights") not in _STARTS_THAT_KEEP_THE_BASE:
        problem = f"an adapter that began so needs a changed base, which is not supported. {MERGE}"
        raise fields.refusal("init_lora_weights", problem)
    # Each variant that PEFT has added is off when its setting is empty.
    for name, value in fields.values.items():
        if name in _UNSUPPORTED and value:
            raise fields.refusal(name, f"{_UNSUPPORTED[name]} not supported. {MERGE}")
        if name not in _READ | _HARMLESS and value:
            raise StartupError(
                f"{fields.path}: {quote(name)} is set, but only plain LoRA is supported. {MERGE}."
            )


def _alpha(fields: Fields, name: str) -> float:
    return fields.required(name, fields.number(name, -_LARGEST_ALPHA, _LARGEST_ALPHA))


def _patterns(fields: Fields, read: Callable[[Fields, str], Value]) -> dict[re.Pattern[str], Value]:
    return {_compile(fields, pattern): read(fields, pattern) for pattern in fields.values}


def _compile(fields: Fields, pattern: str) -> re.Pattern[str]:
    """It matches a module's whole name, or what follows any dot in it."""
    # Nothing can interrupt a match, so what could backtrack for long is refused.
    repeats, branches = (len(re.findall(each, pattern)) for each in ("[*+{]", "[(?]"))
    if repeats > 3 or branches > 6 or re.search(r"\)[*+{]", pattern) or not pattern.isprintable():
        problem = "is too intricate. Name the modules more plainly"
    else:
        try:
            return re.compile(rf"(.*\.)?({pattern})")
        except (re.error, OverflowError):
            problem = "is not a regular expression"
    raise StartupError(f"{fields.path}: {quote(pattern)} in {fields.prefix[:-1]} {problem}.")


def _first_match(patterns: dict[re.Pattern[str], Value], module: str, default: Value) -> Value:
    return next((value for each, value in patterns.items() if each.fullmatch(module)), default)
