"""Gives a GGUF file's tensors the names and the order of rows that the decoder expects."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.fields import quote
from pagewarden_engine.checkpoint.gguf.blocks import FLOAT_FORMATS, unpack
from pagewarden_engine.checkpoint.gguf.header import Entry, Header
from pagewarden_engine.checkpoint.gguf.rope import PAIR_FACTORS
from pagewarden_engine.checkpoint.stored import EMBEDDING, HEAD, Reader, StoredTensor
from pagewarden_engine.checkpoint.weight import Weight
from pagewarden_engine.errors import StartupError

_OUTSIDE_LAYERS = {
    "token_embd.weight": EMBEDDING,
    "output_norm.weight": "model.norm.weight",
    "output.weight": HEAD,
}
_MLP = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate_inp": "mlp.gate",
    **{stored: f"mlp.{name}" for stored, name in _MLP.items()},
}
_WITH_OUTPUT_NORMS = _IN_LAYERS | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
# The first files of Mixtral number their experts. Later ones stack them.
_LAYER_TENSOR = re.compile(r"blk\.(0|[1-9][0-9]{0,3})\.(\w+?)(_exps|\.[0-9]+)?\.(weight|bias)")
_ROTATED = re.compile(r"\.attn_[qk]\.")


def list_tensors(header: Header, config: ModelConfig, interleaved: bool) -> dict[str, StoredTensor]:
    found: dict[str, StoredTensor] = {}
    for whole in header.tensors.values():
        for name, entry in _parameters_in(whole, config):
            head = config.head_dim if interleaved and _ROTATED.search(entry.name) else 1
            kind = FLOAT_FORMATS.get(entry.type.name, entry.type.name)
            read = partial(_read_rows, entry, head)
            # One that is there twice keeps a name that nothing asks for, and is refused for that.
            found[entry.name if name in found else name] = StoredTensor(
                entry.name, entry.path, entry.shape, kind, entry.size, read
            )
    found.pop(PAIR_FACTORS, None)
    return found


def _parameters_in(entry: Entry, config: ModelConfig) -> Iterator[tuple[str, Entry]]:
    match = _LAYER_TENSOR.fullmatch(entry.name)
    if not match or int(match[1]) >= config.layers:
        yield _OUTSIDE_LAYERS.get(entry.name, entry.name), entry
        return
    index, module, which, leaf = match.groups()
    layer, experts = f"model.layers.{index}", config.design.layers[int(index)].experts
    names = _WITH_OUTPUT_NORMS if config.design.output_norms else _IN_LAYERS
    if not which and module in names:
        yield f"{layer}.{names[module]}.{leaf}", entry
    elif not (which and experts and module in _MLP):
        yield entry.name, entry
    elif which != "_exps":
        yield f"{layer}.mlp.experts{which}.{_MLP[module]}.{leaf}", entry
    elif entry.shape[:-2] == (experts.count,):
        for expert in range(experts.count):
            offset = entry.offset + expert * (entry.size // experts.count)
            one = replace(entry, shape=entry.shape[1:], offset=offset)
            yield f"{layer}.mlp.experts.{expert}.{_MLP[module]}.{leaf}", one
    else:
        yield f"{layer}.mlp.experts.0.{_MLP[module]}.{leaf}", entry  # to be refused for its shape


def _read_rows(entry: Entry, head: int, reader: Reader, first: int, end: int) -> Weight:
    """A head of more than one row has RoPE's pairs side by side, and is put back into halves."""
    row_size = entry.size // entry.shape[0]
    start, stop = first - first % head, end + -end % head
    data = reader.read(entry.path, entry.offset + start * row_size, (stop - start) * row_size)
    if head > 1:
        data = np.ascontiguousarray(data.reshape(-1, head // 2, 2, row_size).swapaxes(1, 2))
    weight = unpack(entry.type.name, data.reshape(-1, row_size)[first - start : end - start])
    if not all(
        each is None or np.isfinite(each).all() for each in (weight.scales, weight.min_scales)
    ):
        raise StartupError(
            f"{entry.path} is damaged: the tensor {quote(entry.name)} has a scale that is not "
            "finite. Copy or download it again."
        )
    return weight if len(entry.shape) > 1 else Weight(weight.values.reshape(-1))
