"""Finds the decoder's tensors in a GGUF file, whose own may be stacked, fused or reordered."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.design import DeltaRule, Experts, LayerDesign
from pagewarden_engine.checkpoint.gguf.architectures import Reordered
from pagewarden_engine.checkpoint.gguf.blocks import FLOAT_FORMATS
from pagewarden_engine.checkpoint.gguf.header import Entry, Header
from pagewarden_engine.checkpoint.gguf.rope import FACTOR_TENSORS
from pagewarden_engine.checkpoint.gguf.rows import View, adjacent_pairs, alternate_runs, tiled_heads
from pagewarden_engine.checkpoint.gguf.sizes import own_fields, read_predicting_layers
from pagewarden_engine.checkpoint.gguf.tensor_names import MLP, OUTSIDE_LAYERS, name_in_layer
from pagewarden_engine.checkpoint.stored import StoredTensor

Named = Iterator[tuple[str, View]]

_IN_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,3})\.(.+)")
# The first files of Mixtral number their experts. Later ones stack them.
_OF_EXPERTS = re.compile(r"(ffn_gate|ffn_up|ffn_down|ffn_gate_up)(_exps|\.[0-9]+)\.(weight|bias)")
_KEYS_AND_VALUES = ("attn_k.", "attn_v.", "attn_k_norm.")


def list_tensors(
    header: Header, config: ModelConfig, reordered: Reordered
) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for name, view in _views(header, config, reordered):
        entry = view.entry
        kind = FLOAT_FORMATS.get(entry.type.name, entry.type.name)
        size = entry.size * math.prod(view.shape) // math.prod(entry.shape)
        # One that is there twice keeps a name that nothing asks for, and is refused for that.
        found[entry.name if name in found else name] = StoredTensor(
            entry.name, entry.path, view.shape, kind, size, view.read
        )
    return found


def _views(header: Header, config: ModelConfig, reordered: Reordered) -> Named:
    predicting = read_predicting_layers(own_fields(header.metadata))
    for entry in header.tensors.values():
        match = _IN_LAYER.fullmatch(entry.name)
        if match and int(match[1]) < config.layers:
            layer = config.design.layers[int(match[1])]
            for stored, part in _unfused(match[2], entry, config, layer).items():
                for name, view in _in_layer(stored, part, config, layer):
                    moved = _in_order(name, view, config, layer, reordered)
                    yield f"model.layers.{match[1]}.{name}", moved
        elif not (match and int(match[1]) in predicting) and not _is_rope(entry, config):
            yield OUTSIDE_LAYERS.get(entry.name, entry.name), _whole(entry)


def _is_rope(entry: Entry, config: ModelConfig) -> bool:
    """Whether the config has been read from it."""
    ropes = (layer.rope for layer in config.design.layers if layer.rope)
    return any(entry.name in FACTOR_TENSORS.get(type(rope.scaling), ()) for rope in ropes)


def _unfused(
    stored: str, entry: Entry, config: ModelConfig, layer: LayerDesign
) -> dict[str, Entry]:
    """The converter may put matrices that read the same input on top of each other."""
    design, rule = config.design, layer.recurrence
    module, _, leaf = stored.partition(".")
    if rule and module == "attn_qkv_gate":
        rows = {"attn_qkv": rule.channels, "attn_gate": rule.value_heads * rule.value_dim}
    elif rule and module == "ssm_beta_alpha":
        rows = dict.fromkeys(("ssm_beta", "ssm_alpha"), rule.value_heads)
    elif module == "attn_qkv" and not (rule or design.fused_qkv):
        kv_heads, head_dim = config.heads_of(layer)
        rows = {"attn_q": config.heads * head_dim * (2 if design.attention_gate else 1)}
        rows |= dict.fromkeys(("attn_k", "attn_v"), kv_heads * head_dim)
    elif module == "ffn_up" and design.fused_qkv:  # Phi's
        rows = dict.fromkeys(("ffn_gate", "ffn_up"), config.intermediate_size)
    else:
        return {stored: entry}
    return {f"{name}.{leaf}": part for name, part in _cut(entry, rows).items()} or {stored: entry}


def _in_layer(stored: str, entry: Entry, config: ModelConfig, layer: LayerDesign) -> Named:
    design, rule = config.design, layer.recurrence
    name = name_in_layer(stored, design, layer) or entry.name
    if layer.keys_from is not None and stored.startswith(_KEYS_AND_VALUES):
        return  # Gemma 4's checkpoints have them, unused
    if layer.experts and (match := _OF_EXPERTS.fullmatch(stored)):
        yield from _in_experts(match, entry, layer.experts)
    elif rule and stored == "ssm_ba.weight" and not design.fused_recurrence:
        yield from _betas_and_alphas(entry, rule)
    elif stored == "ssm_conv1d.weight":
        yield name, View(entry, (entry.shape[0], 1, *entry.shape[1:]))
    elif stored == "ffn_gate_inp_shexp.weight" and len(entry.shape) == 1:
        yield name, _whole(replace(entry, shape=(1, *entry.shape)))
    else:
        yield name, View(entry, entry.shape, negated_exponents=stored == "ssm_a")


def _in_experts(match: re.Match[str], entry: Entry, experts: Experts) -> Named:
    module, which, leaf = match.groups()
    least_dimensions = 2 if entry.type.name in FLOAT_FORMATS else 3  # no vector is quantized
    if which != "_exps":
        each = {which[1:]: entry}
    elif len(entry.shape) >= least_dimensions and entry.shape[0] == experts.count:
        parts = _cut(entry, dict.fromkeys(map(str, range(experts.count)), 1))
        each = {index: replace(part, shape=part.shape[1:]) for index, part in parts.items()}
    else:
        each = {"0": replace(entry, shape=(1, *entry.shape))}  # to be refused for its shape
    halves = dict.fromkeys(("ffn_gate", "ffn_up"), experts.intermediate_size)
    for expert, whole in each.items():
        for name, part in ({module: whole} if module in MLP else _cut(whole, halves)).items():
            yield f"mlp.experts.{expert}.{MLP[name]}.{leaf}", _whole(part)


def _betas_and_alphas(entry: Entry, rule: DeltaRule) -> Named:
    """Qwen3-Next has them key head by key head."""
    if entry.shape[0] == 2 * rule.value_heads:
        shape, takers = (rule.value_heads, *entry.shape[1:]), rule.value_heads // rule.key_heads
        for which, name in enumerate(("in_proj_b", "in_proj_a")):
            yield f"linear_attn.{name}.weight", View(entry, shape, alternate_runs(takers, which))


def _in_order(
    name: str, view: View, config: ModelConfig, layer: LayerDesign, reordered: Reordered
) -> View:
    if reordered == "pairs" and name.startswith(("self_attn.q_proj.", "self_attn.k_proj.")):
        return replace(view, rows=adjacent_pairs(config.head_dim))
    rule = layer.recurrence
    if reordered != "value_heads" or not rule or rule.value_heads == rule.key_heads:
        return view
    match name.removeprefix("linear_attn.").removesuffix(".weight"):
        case "in_proj_qkv" | "conv1d":
            start = 2 * rule.key_heads * rule.key_dim
            return replace(view, rows=tiled_heads(rule, rule.value_dim, start))
        case "in_proj_z":
            return replace(view, rows=tiled_heads(rule, rule.value_dim))
        case "in_proj_b" | "in_proj_a" | "A_log" | "dt_bias":
            return replace(view, rows=tiled_heads(rule, 1))
        case "out_proj":
            return replace(view, columns=tiled_heads(rule, rule.value_dim))
        case _:
            return view


def _whole(entry: Entry) -> View:
    return View(entry, entry.shape)


def _cut(entry: Entry, rows: Mapping[str, int]) -> dict[str, Entry]:
    """Into parts of so many rows. Of another height it has none, and is refused for their lack."""
    parts, offset = {}, entry.offset
    if entry.shape[0] == sum(rows.values()):
        for name, count in rows.items():
            parts[name] = replace(entry, shape=(count, *entry.shape[1:]), offset=offset)
            offset += parts[name].size
    return parts
