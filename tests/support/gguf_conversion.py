"""A stand-in for llama.cpp's converter. tests/llama_cpp checks it against the real one."""

import math

import gguf
import numpy as np

_ARCHITECTURES = {
    "mistral": "llama",
    "mixtral": "llama",
    "ministral3": "mistral3",
    "qwen3_moe": "qwen3moe",
    "qwen3_next": "qwen3next",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
}
_PERMUTED = {"llama", "mistral3", "granite", "smollm3"}
_RECURRENT = {"qwen3next", "qwen35", "qwen35moe"}
_WITH_WINDOWS = {"gemma2", "gemma3", "gemma4", "gpt-oss", "phi3"}
_SETTINGS = {
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "head_dim": "attention.key_length",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "top_k_experts": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention.scale",
    "residual_multiplier": "residual_scale",
    "logits_scaling": "logit_scale",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "linear_conv_kernel_dim": "ssm.conv_kernel",
    "linear_key_head_dim": "ssm.state_size",
    "linear_num_key_heads": "ssm.group_count",
    "linear_num_value_heads": "ssm.time_step_rank",
    "num_kv_shared_layers": "attention.shared_kv_layers",
    "hidden_size_per_layer_input": "embedding_length_per_layer_input",
}
_RENAMES = {  # what the gguf package's names lack
    "self_attn.sinks": "attn_sinks.weight",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}


def convert_settings(config):
    """The architecture, and its own keys."""
    architecture = _ARCHITECTURES.get(config["model_type"], config["model_type"])
    settings = {key: config[name] for name, key in _SETTINGS.items() if config.get(name)}
    settings |= _rope_settings(config)
    if architecture in _WITH_WINDOWS:
        settings["attention.sliding_window"] = config["sliding_window"]
    if architecture in _RECURRENT:
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        period = config["layer_types"].index("full_attention") + 1
        settings |= {"ssm.inner_size": values, "full_attention_interval": period}
    if architecture == "gemma4":
        settings |= _gemma4_settings(config)
    return architecture, settings


def convert_tensors(folder, config, architecture):
    from safetensors.torch import load_file

    [known] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(known, config["num_hidden_layers"])
    tensors, experts = _rope_tensors(config), {}
    for shard in folder.glob("*.safetensors"):
        for name, tensor in load_file(shard).items():
            if name.startswith("mtp."):
                continue
            array, parts = (
                _changed(name, tensor.float().numpy(), config, architecture),
                name.split("."),
            )
            layer, leaf = f"blk.{parts[2:3] and parts[2]}", ".".join(parts[3:])
            if "experts" in parts[-2:]:
                tensors |= _stacked_experts(layer, parts[-1], array, architecture)
            elif "experts" in parts:
                role = {"w1": "gate", "w3": "up", "w2": "down"}.get(parts[-2], parts[-2])
                stack = f"{layer}.ffn_{role.removesuffix('_proj')}_exps.weight"
                experts.setdefault(stack, {})[int(parts[-3])] = array
            elif "in_proj_qkvz" in parts:
                tensors |= _sorted_inputs(layer, array, config)
            elif leaf in _RENAMES:
                tensors[f"{layer}.{_RENAMES[leaf]}"] = array
            else:
                tensors[names.get_name(name, try_suffixes=[".weight", ".bias"])] = array
    for stack, each in experts.items():
        tensors[stack] = np.stack([each[index] for index in sorted(each)])
    if architecture == "qwen35":
        merge(tensors, "attn_qkv_gate", "attn_qkv", "attn_gate")
        merge(tensors, "ssm_beta_alpha", "ssm_beta", "ssm_alpha")
    return {name: np.ascontiguousarray(array) for name, array in tensors.items()}


def merge(tensors, whole, *parts):
    """In each layer that has the parts, it puts them on top of each other."""
    for name in [name for name in tensors if f".{parts[0]}." in name]:
        each = [tensors.pop(name.replace(parts[0], part)) for part in parts]
        tensors[name.replace(parts[0], whole)] = np.concatenate(each)


def _far_rope(config):
    return config["rope_parameters"].get("full_attention", config["rope_parameters"])


def _rope_settings(config):
    rope = _far_rope(config)
    kind, settings = rope["rope_type"], {"rope.freq_base": float(rope["rope_theta"])}
    if local := config["rope_parameters"].get("sliding_attention"):
        settings["rope.freq_base_swa"] = local["rope_theta"]
    if kind in ("linear", "yarn"):
        settings |= {"rope.scaling.type": kind, "rope.scaling.factor": rope["factor"]}
    if kind in ("yarn", "longrope"):
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if kind == "longrope":
        logarithm = math.log(
            config["max_position_embeddings"], rope["original_max_position_embeddings"]
        )
        settings["rope.scaling.attn_factor"] = logarithm**0.5
    if kind != "proportional" and "partial_rotary_factor" in rope:
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        settings["rope.dimension_count"] = int(head_dim * rope["partial_rotary_factor"])
    if "llama_4_scaling_beta" in rope:
        settings["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
        settings["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
    return settings


def _rope_tensors(config):
    rope = _far_rope(config)
    match rope["rope_type"]:
        case "llama3":
            exponents = np.arange(0, config["head_dim"], 2) / config["head_dim"]
            wavelengths = 2 * np.pi * rope["rope_theta"] ** exponents
            turns = rope["original_max_position_embeddings"] / wavelengths
            ends = rope["low_freq_factor"], rope["high_freq_factor"]
            factors = {"freqs": 1 / np.interp(turns, ends, [1 / rope["factor"], 1])}
        case "proportional":
            pairs = _full_layer(config)["head_dim"] // 2
            turning = np.arange(pairs) < int(pairs * rope["partial_rotary_factor"])
            factors = {"freqs": np.where(turning, 1, 1e30)}
        case "longrope":
            factors = {f"factors_{each}": rope[f"{each}_factor"] for each in ("short", "long")}
        case _:
            factors = {}
    return {f"rope_{name}.weight": np.float32(each) for name, each in factors.items()}


def _full_layer(config):
    """Gemma 4's settings for a layer without a window."""
    return config | next(iter(config["per_layer_config"].values()))


def _gemma4_settings(config):
    sliding = [each == "sliding_attention" for each in config["layer_types"]]
    full, first_sharing = _full_layer(config), len(sliding) - config["num_kv_shared_layers"]
    wide = [config["use_double_wide_mlp"] and i >= first_sharing for i in range(len(sliding))]
    return {
        "attention.sliding_window_pattern": sliding,
        "attention.key_length": full["head_dim"],
        "attention.key_length_swa": config["head_dim"],
        "attention.head_count_kv": [
            (config if slides else full)["num_key_value_heads"] for slides in sliding
        ],
        "feed_forward_length": [config["intermediate_size"] * (1 + each) for each in wide],
    }


def _changed(name, array, config, architecture):
    module = name.split(".")[-2]
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    if architecture in _PERMUTED and module in heads:
        return _swapped(array, heads[module], 2, -1, 1)
    adds_one = architecture in {"gemma2", "gemma3", *_RECURRENT} and name.endswith("norm.weight")
    if "linear_attn" not in name:
        return array + 1 if adds_one else array
    if name.endswith("A_log"):
        array = -np.exp(array)
    if module == "conv1d":
        array = array[:, 0]
    if architecture == "qwen3next" or module == "norm":
        return array
    key_heads = config["linear_num_key_heads"]
    sizes = 1, key_heads, config["linear_num_value_heads"] // key_heads, -1
    if module == "out_proj":
        return _swapped(array.T, *sizes).T
    start = 2 * key_heads * config["linear_key_head_dim"] * (module in ("in_proj_qkv", "conv1d"))
    return np.concatenate([array[:start], _swapped(array[start:], *sizes)])


def _swapped(array, *sizes):
    """Sees its rows as four dimensions, and swaps the middle two."""
    return array.reshape(*sizes, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)


def _stacked_experts(layer, name, array, architecture):
    role, leaf = name.split("_proj")[0], "bias" if name.endswith("bias") else "weight"
    parts = {role: array}
    if architecture == "gpt-oss":  # its matrices are transposed, and its gates and ups alternate
        array = array.swapaxes(1, -1)
        parts = {role: array} if role == "down" else {"gate": array[:, ::2], "up": array[:, 1::2]}
    elif role == "gate_up" and architecture != "gemma4":
        parts = dict(zip(("gate", "up"), np.split(array, 2, axis=1), strict=True))
    return {f"{layer}.ffn_{role}_exps.{leaf}": part for role, part in parts.items()}


def _sorted_inputs(layer, array, config):
    """Qwen3-Next's queries, keys, values and gates, which its checkpoint has by key head."""
    key_heads, key_dim = config["linear_num_key_heads"], config["linear_key_head_dim"]
    heads = array.reshape(key_heads, -1, array.shape[1])
    cuts = [key_dim, 2 * key_dim, key_dim + heads.shape[1] // 2]
    *qkv, gates = (each.reshape(-1, array.shape[1]) for each in np.split(heads, cuts, axis=1))
    return {f"{layer}.attn_qkv.weight": np.concatenate(qkv), f"{layer}.attn_gate.weight": gates}
