"""A tiny model of each family, with the features that set the family apart turned on."""

import torch
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import TOKENIZER_SIZE, write_tiny_checkpoint

LLAMA3_ROPE = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}
YARN_ROPE = {"factor": 4.0, "original_max_position_embeddings": 512}
GRANITE_SCALES = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.4,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.05,  # large enough to matter
}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_hidden_layers": 3,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}


def _settings(window):
    gemma4 = {
        "model_type": "gemma4_text",
        "head_dim": 16,
        "global_head_dim": 32,
        "sliding_window": window,
        "layer_types": ["sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "final_logit_softcapping": 5.0,
    }
    return {
        "llama2": {
            "dtype": torch.float16,
            "num_key_value_heads": 4,
            "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0},
        },
        "llama3": {
            "tie_word_embeddings": True,
            "rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3_ROPE},
        },
        "mistral": {"model_type": "mistral", "sliding_window": window, "dtype": torch.float32},
        "ministral": {
            "model_type": "ministral",
            "head_dim": 16,
            "sliding_window": window,
            "layer_types": ["full_attention", "sliding_attention"],
        },
        "mixtral": {
            "model_type": "mixtral",
            "sliding_window": window,
            "num_local_experts": 4,
            "max_shard_size": "200KB",
        },
        "qwen2": {
            "model_type": "qwen2",
            "use_sliding_window": True,
            "sliding_window": window,
            "max_window_layers": 1,
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, **YARN_ROPE},
        },
        "qwen3": {"model_type": "qwen3", "head_dim": 24, "tie_word_embeddings": True},
        "qwen3_moe": {
            "model_type": "qwen3_moe",
            "head_dim": 24,
            "num_experts": 10,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 40,
            "mlp_only_layers": [0],
        },
        "gemma3": {
            "model_type": "gemma3_text",
            "head_dim": 24,
            "query_pre_attn_scalar": 12,
            # Its scaled embedding, as a random tied head, would be sure that each token repeats.
            "tie_word_embeddings": False,
            "sliding_window": window,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 2e4},
                "full_attention": {"rope_type": "linear", "rope_theta": 5e5, "factor": 8.0},
            },
        },
        "granite": {"model_type": "granite", **GRANITE_SCALES},
        "granite4": {
            "model_type": "granitemoehybrid",
            "layer_types": ["attention", "attention"],
            "position_embedding_type": "rope",
            "num_local_experts": 0,
            "shared_intermediate_size": 96,
            **GRANITE_SCALES,
        },
        "smollm3": {"model_type": "smollm3", "no_rope_layer_interval": 2, "pad_token_id": 0},
        "qwen3_5": {"model_type": "qwen3_5_text", **DELTA_RULE},
        "qwen3_5_moe": {"model_type": "qwen3_5_moe_text", **DELTA_RULE, **SHARED_EXPERT},
        "qwen3_next": {"model_type": "qwen3_next", **DELTA_RULE, **SHARED_EXPERT},
        "gemma4": gemma4
        | {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": TOKENIZER_SIZE,
        },
        "gemma4_moe": gemma4
        | {
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 32,
        },
        "gpt_oss": {
            "model_type": "gpt_oss",
            "head_dim": 16,
            "sliding_window": window,
            "intermediate_size": 96,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "rope_parameters": {"rope_type": "yarn", "truncate": False, **YARN_ROPE},
        },
        "phi3": {
            "model_type": "phi3",
            "pad_token_id": 0,
            "sliding_window": window,
            # Any longer sequence has the long factors in transformers too.
            "original_max_position_embeddings": 2,
            "rope_parameters": {
                "rope_type": "longrope",
                "partial_rotary_factor": 0.75,
                "short_factor": [1.0, 1.0, 1.25, 1.5, 2.0, 2.5],
                "long_factor": [1.0, 1.5, 3.0, 6.0, 12.0, 24.0],
                "attention_factor": 1.25,
            },
        },
        "ministral3": {
            "model_type": "ministral3",
            "head_dim": 16,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1e6,
                "factor": 16.0,
                "original_max_position_embeddings": 32,
                "mscale": 1.0,
                "mscale_all_dim": 1.0,
                "llama_4_scaling_beta": 0.1,
            },
        },
        "gemma2": {
            "model_type": "gemma2",
            "head_dim": 24,
            "query_pre_attn_scalar": 12,
            "sliding_window": window,
            "attn_logit_softcapping": 4.0,
            "final_logit_softcapping": 5.0,
        },
    }


FAMILIES = list(_settings(None))


def write_family(folder, family, *, window=150, **overrides):
    return write_tiny_checkpoint(folder, **_settings(window)[family] | overrides)


def load_oracle(folder):
    """transformers' default attention would leave out Gemma 2's cap on scores."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if getattr(model.config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")
    return model
