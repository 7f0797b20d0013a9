"""The settings and tensors of models that are not Llamas, as llama.cpp's converter names them."""

from dataclasses import dataclass
from typing import Any

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Blueprint:
    architecture: str
    settings: dict[str, Any]
    tensors: Shapes

    @property
    def layers(self) -> int:
        return int(self.settings["block_count"])

    @property
    def vocab_size(self) -> int:
        return self.tensors["token_embd.weight"][0]


def qwen3_moe(layers: int, vocab_size: int, experts: int = 128) -> Blueprint:
    """With the layers of Qwen3-30B-A3B."""
    width, heads, kv_heads, head_dim, inner = 2048, 32, 4, 128, 768
    settings = _settings(layers, width, heads, kv_heads, head_dim) | {
        "feed_forward_length": 6144,
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": inner,
    }
    layer = _attention(width, heads, kv_heads, head_dim) | {
        "ffn_norm.weight": (width,),
        "ffn_gate_inp.weight": (experts, width),
        "ffn_gate_exps.weight": (experts, inner, width),
        "ffn_up_exps.weight": (experts, inner, width),
        "ffn_down_exps.weight": (experts, width, inner),
    }
    tensors = _tensors([layer] * layers, vocab_size, width) | {"output.weight": (vocab_size, width)}
    return Blueprint("qwen3moe", settings, tensors)


def qwen3_5(layers: int, vocab_size: int) -> Blueprint:
    """With the layers of Qwen3.5-0.8B: three recurrent ones, and then one of attention."""
    width, heads, kv_heads, head_dim, inner = 1024, 8, 2, 256, 3584
    state_heads, state_dim, taps, period = 16, 128, 4, 4
    values = state_heads * state_dim
    settings = _settings(layers, width, heads, kv_heads, head_dim) | {
        "feed_forward_length": inner,
        "full_attention_interval": period,
        "rope.dimension_count": head_dim // 4,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": taps,
        "ssm.state_size": state_dim,
        "ssm.group_count": state_heads,
        "ssm.time_step_rank": state_heads,
        "ssm.inner_size": values,
    }
    mlp: Shapes = {
        "post_attention_norm.weight": (width,),
        "ffn_gate.weight": (inner, width),
        "ffn_up.weight": (inner, width),
        "ffn_down.weight": (width, inner),
    }
    gated = _attention(width, heads, kv_heads, head_dim)
    gated["attn_q.weight"] = 2 * heads * head_dim, width
    recurrent: Shapes = {
        "attn_norm.weight": (width,),
        "attn_qkv_gate.weight": (4 * values, width),
        "ssm_beta_alpha.weight": (2 * state_heads, width),
        "ssm_conv1d.weight": (3 * values, taps),
        "ssm_a": (state_heads,),
        "ssm_dt.bias": (state_heads,),
        "ssm_norm.weight": (state_dim,),
        "ssm_out.weight": (width, values),
    }
    stack = [(recurrent if (index + 1) % period else gated) | mlp for index in range(layers)]
    return Blueprint("qwen35", settings, _tensors(stack, vocab_size, width))


def _settings(layers: int, width: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    return {
        "block_count": layers,
        "context_length": 8192,
        "embedding_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }


def _attention(width: int, heads: int, kv_heads: int, head_dim: int) -> Shapes:
    return {
        "attn_norm.weight": (width,),
        "attn_q.weight": (heads * head_dim, width),
        "attn_k.weight": (kv_heads * head_dim, width),
        "attn_v.weight": (kv_heads * head_dim, width),
        "attn_q_norm.weight": (head_dim,),
        "attn_k_norm.weight": (head_dim,),
        "attn_output.weight": (width, heads * head_dim),
    }


def _tensors(layers: list[Shapes], vocab_size: int, width: int) -> Shapes:
    return {"token_embd.weight": (vocab_size, width), "output_norm.weight": (width,)} | {
        f"blk.{index}.{name}": shape
        for index, layer in enumerate(layers)
        for name, shape in layer.items()
    }


BLUEPRINTS = {
    # A sixteenth of its 48 layers, and of its vocabulary, so that the head keeps its share.
    "qwen3-30b-a3b-slice": qwen3_moe(layers=3, vocab_size=9472),
    # Whole, but with Llama 3's vocabulary, which is about half of its own.
    "qwen3.5-0.8b": qwen3_5(layers=24, vocab_size=128_256),
}
