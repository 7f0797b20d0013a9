"""Each architecture's design: what its file says, and what llama.cpp takes for granted.

Where a family adds 1 to its norms' weights, the converter has done that already.
"""

from dataclasses import replace

from pagewarden_engine.checkpoint.design import (
    MOST_EXPERTS,
    DeltaRule,
    Design,
    Experts,
    LayerDesign,
)
from pagewarden_engine.checkpoint.fields import Fields
from pagewarden_engine.checkpoint.gguf.header import Array, read_list
from pagewarden_engine.checkpoint.gguf.rope import (
    read_long_rope,
    read_query_scaling,
    read_rope,
    read_theta,
    read_width,
)
from pagewarden_engine.checkpoint.gguf.sizes import Sizes, read_head_dim
from pagewarden_engine.checkpoint.rope import Rope

_MOST_EXPERTS_IN_ALL = 1 << 15
_WINDOW = "attention.sliding_window"


def llama(sizes: Sizes, rope: Rope | None = None) -> Design:
    rope, experts, tensors = rope or read_rope(sizes), _read_experts(sizes), sizes.tensors
    layers = (
        LayerDesign(
            rope,
            experts=experts if f"blk.{index}.ffn_gate_inp.weight" in tensors else None,
            kv_heads=sizes.kv_heads[index],
            mlp_size=sizes.mlp_sizes[index],
        )
        for index in range(sizes.layers)
    )
    return Design(
        tuple(layers),
        qkv_bias=any(name.endswith((".attn_q.bias", ".attn_qkv.bias")) for name in tensors),
        output_bias=any(name.endswith(".attn_output.bias") for name in tensors),
    )


def qwen3(sizes: Sizes) -> Design:
    return replace(llama(sizes), head_norms=True)


def qwen3_next(sizes: Sizes) -> Design:
    """Qwen3.5 too. Its multimodal RoPE gives text one position on all axes, which is plain RoPE."""
    fields = sizes.fields
    design, rule = llama(sizes, read_rope(sizes, partial=True)), _read_rule(fields)
    period = fields.integer("full_attention_interval") or 4
    recurrent = _read_pattern(sizes, "attention.recurrent_layers", period)
    layers = (
        replace(layer, rope=None, recurrence=rule) if recurs else layer
        for layer, recurs in zip(design.layers, recurrent, strict=True)
    )
    is_first_file = fields.prefix == "qwen3next." and "blk.0.ssm_in.weight" in sizes.tensors
    design = replace(
        design,
        layers=tuple(layers),
        head_norms=True,
        attention_gate=True,
        fused_recurrence=is_first_file,
    )
    if not fields.get("expert_count"):
        return design
    return _with_experts(design, shared_size=fields.size("expert_shared_feed_forward_length"))


def granite(sizes: Sizes) -> Design:
    design, fields = llama(sizes), sizes.fields
    if fields.flag("rope.scaling.finetuned") is False:  # its switch for RoPE
        design = _with_rope_in(design, [False] * sizes.layers)

    def multiplier(name: str) -> float | None:
        return fields.number(name, 1e-6, 1e6)

    return replace(
        design,
        embedding_scale=multiplier("embedding_scale") or 1.0,
        score_scale=multiplier("attention.scale"),
        update_scale=multiplier("residual_scale") or 1.0,
        logit_scale=1 / fields.required("logit_scale", multiplier("logit_scale")),
    )


def smollm3(sizes: Sizes) -> Design:
    return _with_rope_in(llama(sizes), _read_pattern(sizes, "attention.rope_pattern", 4))


def mistral3(sizes: Sizes) -> Design:
    return llama(sizes, replace(read_rope(sizes), query_scaling=read_query_scaling(sizes.fields)))


def phi3(sizes: Sizes) -> Design:
    design = llama(sizes, read_long_rope(sizes))
    window = sizes.fields.integer(_WINDOW, lowest=0) or None
    layers = tuple(replace(layer, window=window) for layer in design.layers)
    return replace(design, layers=layers, fused_qkv=True)


def gpt_oss(sizes: Sizes) -> Design:
    # The converter leaves out that its YaRN is not rounded to whole pairs.
    sizes = _with_defaults(sizes, {"rope.scaling.yarn_truncate": False})
    rope = read_rope(sizes)
    if sizes.fields.get("rope.freq_base_swa") not in (None, rope.theta):
        raise sizes.fields.refusal("rope.freq_base_swa", "must equal rope.freq_base")
    design = _with_experts(_with_windows(llama(sizes, rope), sizes, 2, rope), biased=True)
    return replace(design, sinks=True, activation="clamped_silu")


def gemma2(sizes: Sizes) -> Design:
    defaults = {"attn_logit_softcapping": 50, "final_logit_softcapping": 30, _WINDOW: 4096}
    sizes = _with_defaults(sizes, defaults | {"rope.freq_base_swa": read_rope(sizes).theta})
    return replace(
        _gemma(sizes, period=2),
        score_scale=_gemma_score_scale(sizes, layers_of_27b=46),
        score_cap=_read_cap(sizes.fields, "attn_logit_softcapping"),
    )


def gemma3(sizes: Sizes) -> Design:
    scale = _gemma_score_scale(sizes, layers_of_27b=62)
    return replace(_gemma(sizes, period=6), head_norms=True, score_scale=scale)


def gemma4(sizes: Sizes) -> Design:
    fields, design = sizes.fields, _with_experts(_gemma(sizes, period=6), beside_mlp=True)
    local_dim = read_head_dim(fields, "_swa")
    read_width(fields, "rope.dimension_count_swa", local_dim, partial=False)
    layers = [replace(each, head_dim=local_dim) if each.window else each for each in design.layers]

    # The last few layers each read the keys of the last one like it that has its own.
    sharing = "attention.shared_kv_layers"
    first = sizes.layers - (fields.integer(sharing, 0, sizes.layers) or 0)
    sources: dict[object, int] = {}
    for index, layer in enumerate(layers):
        kind = layer.window, layer.kv_heads
        if index < first:
            sources[kind] = index
            has_values = any(f"blk.{index}.attn_{x}.weight" in sizes.tensors for x in ("v", "qkv"))
            layers[index] = replace(layer, keys_as_values=not (has_values or layer.window))
        elif kind in sources:
            layers[index] = replace(layer, keys_from=sources[kind])
        else:
            raise fields.refusal(sharing, "some kind of layer would have no keys")
    return replace(
        design,
        layers=tuple(layers),
        head_norms=True,
        value_norms=True,
        score_scale=1.0,
        layer_scales=True,
        layer_input_size=fields.integer("embedding_length_per_layer_input", lowest=0) or 0,
    )


def _gemma(sizes: Sizes, period: int) -> Design:
    local = Rope(read_theta(sizes.fields, "rope.freq_base_swa"))
    return replace(
        _with_windows(llama(sizes), sizes, period, local),
        output_norms=True,
        activation="gelu_tanh",
        embedding_scale=sizes.hidden_size**0.5,
        logit_cap=_read_cap(sizes.fields, "final_logit_softcapping"),
    )


def _gemma_score_scale(sizes: Sizes, layers_of_27b: int) -> float | None:
    """A file lacks it. Only the largest size has another than its heads' size gives."""
    return (sizes.hidden_size / sizes.heads) ** -0.5 if sizes.layers == layers_of_27b else None


def _read_cap(fields: Fields, name: str) -> float | None:
    return fields.number(name, 1e-3, 1e6) if fields.get(name) else None


def _with_defaults(sizes: Sizes, defaults: dict[str, float]) -> Sizes:
    return replace(sizes, fields=sizes.fields.over(defaults))


def _with_rope_in(design: Design, turning: list[bool]) -> Design:
    layers = zip(design.layers, turning, strict=True)
    kept = (layer if turns else replace(layer, rope=None) for layer, turns in layers)
    return replace(design, layers=tuple(kept))


def _with_windows(design: Design, sizes: Sizes, period: int, rope: Rope) -> Design:
    if not (window := sizes.fields.integer(_WINDOW, lowest=0)):
        return design
    sliding = _read_pattern(sizes, "attention.sliding_window_pattern", period)
    layers = (
        replace(layer, rope=rope, window=window) if slides else layer
        for layer, slides in zip(design.layers, sliding, strict=True)
    )
    return replace(design, layers=tuple(layers))


def _read_pattern(sizes: Sizes, name: str, period: int) -> list[bool]:
    """A flag for each layer, or else a period, in which all but the last layer have it set."""
    fields = sizes.fields
    if isinstance(fields.get(name), Array):
        return read_list(fields, name, bool, fields.size("block_count"))[: sizes.layers]
    period = fields.integer(name) or period
    return [(index + 1) % period != 0 for index in range(sizes.layers)]


def _read_experts(sizes: Sizes) -> Experts | None:
    fields, most = sizes.fields, min(MOST_EXPERTS, _MOST_EXPERTS_IN_ALL // sizes.layers)
    if not (count := fields.integer("expert_count", 0, most)):
        return None
    width = fields.integer("expert_feed_forward_length") or sizes.mlp_sizes[0]
    return Experts(count, fields.size("expert_used_count", count), width, renormalized=True)


def _with_experts(
    design: Design, *, biased: bool = False, shared_size: int = 0, beside_mlp: bool = False
) -> Design:
    def changed(experts: Experts) -> Experts:
        return replace(experts, biased=biased, shared_size=shared_size, beside_mlp=beside_mlp)

    layers = (
        replace(each, experts=each.experts and changed(each.experts)) for each in design.layers
    )
    return replace(design, layers=tuple(layers))


def _read_rule(fields: Fields) -> DeltaRule:
    """Its sizes go by the names of Mamba's."""
    key_heads, value_heads = fields.size("ssm.group_count"), fields.size("ssm.time_step_rank")
    if value_heads % key_heads:
        raise fields.refusal("ssm.group_count", f"must divide the {value_heads} value heads")
    key_dim, values = fields.size("ssm.state_size"), fields.size("ssm.inner_size")
    if values % value_heads:
        raise fields.refusal("ssm.inner_size", f"must be a multiple of {value_heads} value heads")
    taps = fields.required("ssm.conv_kernel", fields.integer("ssm.conv_kernel", 2, key_dim + 1))
    return DeltaRule(key_heads, value_heads, key_dim, values // value_heads, taps)
