"""Settings that change a model's arithmetic elsewhere, and that no family here reads.

transformers, vLLM or a checkpoint's own code acts on each. Ignoring one would give wrong answers
with no error. A family that implements one lists it among its defaults.
"""

from collections.abc import Collection

from pagewarden_engine.checkpoint.fields import Fields

# What the model would need, and its settings, each with the value that changes nothing.
_FEATURES: dict[str, dict[str, object]] = {
    "attention that is not causal": {
        "is_causal": True,
        "use_bidirectional_attention": False,
        "is_encoder_decoder": False,
    },
    "chunked or sparse attention": {
        "dual_chunk_attention_config": {},
        "attention_chunk_size": 0,
        "sparse_attention_config": {},
        "sparse_config": {},
    },
    "another family's pattern of layers": {
        "sliding_window_pattern": None,
        "interleaved_sliding_window": None,
        "per_layer_config": {},
        "kv_sharing_modes": [],
        "num_kv_shared_layers": 0,
        "parallel_attn": False,
        "use_parallel_residual": False,
    },
    "soft caps or clipping": {
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
        "clip_qkv": None,
        "swiglu_limit": None,
    },
    "scaled activations": {
        "attention_multiplier": None,
        "query_pre_attn_scalar": None,
        "embedding_multiplier": 1,
        "residual_multiplier": 1,
        "logits_scaling": 1,
        "logit_scale": 1,
        "scale_emb": 1,
        "scale_depth": None,
        "dim_model_base": None,
        "use_logn_attn": False,
        "llama_4_scaling": {},
        "norm_head": False,
    },
    "another encoding of positions": {
        "position_embedding_type": "rope",
        "alibi": False,
        "use_alibi": False,
        "use_dynamic_ntk": False,
        "rope_interleaved": False,
        "rope_ratio": 1,
        "rope_pct": 1,
        "rotary_pct": 1,
        "rope_local_base_freq": None,
        "no_rope_layers": [],
        "no_rope_layer_interval": 0,
    },
    "another way to choose experts": {"scoring_func": "softmax", "routed_scaling_factor": 1},
    "weights from another file": {"transformers_weights": "model.safetensors"},
}


def refuse_foreign_settings(fields: Fields, implemented: Collection[str]) -> None:
    for feature, settings in _FEATURES.items():
        for name, neutral in settings.items():
            if name not in implemented and fields.get(name) not in (None, neutral):
                raise fields.refusal(name, f"this model_type is not served with {feature}")
