"""The tensors that a checkpoint must hold, by the names that the decoder asks for."""

from collections.abc import Iterator

from pagewarden_engine.checkpoint.config import ModelConfig
from pagewarden_engine.checkpoint.design import Experts
from pagewarden_engine.checkpoint.tensors import EMBEDDING, HEAD, Shape


def parameter_shapes(config: ModelConfig) -> Iterator[tuple[str, Shape]]:
    if not config.tied_head:
        yield HEAD, (config.vocab_size, config.hidden_size)
    yield EMBEDDING, (config.vocab_size, config.hidden_size)
    for index, layer in enumerate(config.design.layers):
        for name, shape in _layer_shapes(config, layer.experts):
            yield f"model.layers.{index}.{name}", shape
    yield "model.norm.weight", (config.hidden_size,)


def _layer_shapes(config: ModelConfig, experts: Experts | None) -> Iterator[tuple[str, Shape]]:
    design, hidden = config.design, config.hidden_size
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    yield "input_layernorm.weight", (hidden,)
    for name, shape, biased in (
        ("q_proj", (queries, hidden), design.qkv_bias),
        ("k_proj", (keys, hidden), design.qkv_bias),
        ("v_proj", (keys, hidden), design.qkv_bias),
        ("o_proj", (hidden, queries), design.output_bias),
    ):
        yield f"self_attn.{name}.weight", shape
        if biased:
            yield f"self_attn.{name}.bias", shape[:1]
    if design.head_norms:
        yield "self_attn.q_norm.weight", (config.head_dim,)
        yield "self_attn.k_norm.weight", (config.head_dim,)
    yield "post_attention_layernorm.weight", (hidden,)
    if design.output_norms:
        yield "pre_feedforward_layernorm.weight", (hidden,)
        yield "post_feedforward_layernorm.weight", (hidden,)

    if experts is None:
        yield from _mlp_shapes("mlp", hidden, config.intermediate_size)
    else:
        yield "mlp.gate.weight", (experts.count, hidden)
        for index in range(experts.count):
            yield from _mlp_shapes(f"mlp.experts.{index}", hidden, experts.intermediate_size)


def _mlp_shapes(module: str, hidden: int, intermediate: int) -> Iterator[tuple[str, Shape]]:
    yield f"{module}.gate_proj.weight", (intermediate, hidden)
    yield f"{module}.up_proj.weight", (intermediate, hidden)
    yield f"{module}.down_proj.weight", (hidden, intermediate)
