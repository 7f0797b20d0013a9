"""The settings that every architecture has."""

from collections.abc import Mapping
from dataclasses import dataclass

from pagewarden_engine.checkpoint.design import MOST_LAYERS
from pagewarden_engine.checkpoint.fields import Fields, quote
from pagewarden_engine.checkpoint.gguf.header import Array, Entry, Header, read_list
from pagewarden_engine.errors import StartupError

_WIDEST_HEAD = 1024


@dataclass(frozen=True, slots=True)
class Sizes:
    fields: Fields  # the architecture's own
    tensors: Mapping[str, Entry]
    vocab_size: int
    hidden_size: int
    heads: int
    head_dim: int
    kv_heads: list[int]  # for each layer
    mlp_sizes: list[int]

    @property
    def layers(self) -> int:
        return len(self.kv_heads)


def read_sizes(header: Header) -> Sizes:
    fields = own_fields(header.metadata)
    hidden_size, heads = fields.size("embedding_length"), fields.size("attention.head_count")
    vocab_size = matrix_of(header, "token_embd.weight", None, hidden_size).shape[0]
    layers = fields.size("block_count", MOST_LAYERS) - len(read_predicting_layers(fields))
    defaults = {
        "attention.key_length": hidden_size // heads,
        "attention.head_count_kv": heads,
        "feed_forward_length": fields.get("expert_feed_forward_length"),
    }
    filled = fields.over(defaults)
    kv_heads = _read_for_each_layer(filled, "attention.head_count_kv")[:layers]
    if any(heads % each for each in kv_heads):
        raise fields.refusal("attention.head_count_kv", f"must divide the {heads} heads")
    mlp_sizes = _read_for_each_layer(filled, "feed_forward_length")[:layers]
    head_dim = read_head_dim(filled)
    return Sizes(
        fields, header.tensors, vocab_size, hidden_size, heads, head_dim, kv_heads, mlp_sizes
    )


def own_fields(metadata: Fields) -> Fields:
    return metadata.under(f"{metadata.get('general.architecture')}.")


def read_predicting_layers(fields: Fields) -> range:
    """The last blocks may guess further tokens, and are no part of the decoder."""
    blocks = fields.size("block_count", MOST_LAYERS)
    return range(blocks - (fields.integer("nextn_predict_layers", 0, blocks - 1) or 0), blocks)


def read_head_dim(fields: Fields, suffix: str = "") -> int:
    keys, values = f"attention.key_length{suffix}", f"attention.value_length{suffix}"
    if (head_dim := fields.size(keys, _WIDEST_HEAD)) % 2:
        raise fields.refusal(keys, "RoPE needs an even size")
    if fields.integer(values) not in (None, head_dim):
        raise fields.refusal(values, f"only the size of a key, {head_dim}, is supported")
    return head_dim


def matrix_of(header: Header, name: str, rows: int | None, columns: int) -> Entry:
    """A size must be borne out by the file before anything is made that large."""
    if (entry := header.tensors.get(name)) is None:
        raise StartupError(f"{header.metadata.path} lacks the tensor {name}.")
    if entry.shape != (due := (rows or entry.shape[0], columns)):
        raise StartupError(
            f"{entry.path}: {name} has shape {quote(entry.shape)}, but the model's settings call "
            f"for {quote(due)}."
        )
    return entry


def _read_for_each_layer(fields: Fields, name: str) -> list[int]:
    blocks = fields.size("block_count")
    if not isinstance(fields.get(name), Array):
        return [fields.size(name)] * blocks
    if min(sizes := read_list(fields, name, int, blocks)) < 1:
        raise fields.refusal(name, "every layer's must be above 0")
    return sizes
