"""A tiny model of each family, with the features that set the family apart turned on."""

import torch

from tests.support.checkpoints import write_tiny_checkpoint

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


def _settings(window):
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
    }


FAMILIES = list(_settings(None))


def write_family(folder, family, *, window=150, **overrides):
    return write_tiny_checkpoint(folder, **_settings(window)[family] | overrides)
