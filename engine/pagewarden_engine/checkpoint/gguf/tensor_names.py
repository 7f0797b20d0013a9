"""The decoder's name for each of a GGUF file's tensors."""

from pagewarden_engine.checkpoint.design import Design, LayerDesign
from pagewarden_engine.checkpoint.stored import EMBEDDING, HEAD, LAYER_EMBEDDINGS

OUTSIDE_LAYERS = {
    "token_embd.weight": EMBEDDING,
    "output_norm.weight": "model.norm.weight",
    "output.weight": HEAD,
    "per_layer_token_embd.weight": LAYER_EMBEDDINGS,
    "per_layer_model_proj.weight": "model.per_layer_model_projection.weight",
    "per_layer_proj_norm.weight": "model.per_layer_projection_norm.weight",
}
MLP = {"ffn_gate": "gate_proj", "ffn_up": "up_proj", "ffn_down": "down_proj"}

_PARAMETERS = {
    "attn_sinks.weight": "self_attn.sinks",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_inp.scale": "mlp.gate.scale",
    "ffn_down_exps.scale": "mlp.gate.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}
_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{stored: f"mlp.{name}" for stored, name in MLP.items()},
    "ffn_gate_inp": "mlp.gate",
    **{f"{stored}_shexp": f"mlp.shared_expert.{name}" for stored, name in MLP.items()},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_RECURRENT_MODULES = {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_in": "in_proj_qkvz",
    "ssm_ba": "in_proj_ba",
    "ssm_conv1d": "conv1d",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def name_in_layer(stored: str, design: Design, layer: LayerDesign) -> str | None:
    """Both names are without their layer's prefix. None if the decoder has no such tensor."""
    module, dot, leaf = stored.partition(".")
    if stored in _PARAMETERS:
        return _PARAMETERS[stored]
    if layer.recurrence and module in _RECURRENT_MODULES:
        return f"linear_attn.{_RECURRENT_MODULES[module]}{dot}{leaf}"
    if design.output_norms and module == "ffn_norm":
        return f"pre_feedforward_layernorm{dot}{leaf}"
    return f"{_MODULES[module]}{dot}{leaf}" if module in _MODULES else None
