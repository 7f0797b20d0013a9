"""Reading config.json and generation_config.json."""

import json
import pickle
import subprocess
import sys

import pytest

from pagewarden_engine.checkpoint.config import (
    GenerationDefaults,
    read_generation_config,
    read_model_config,
)
from pagewarden_engine.checkpoint.json_files import read_json
from pagewarden_engine.errors import StartupError

MINIMAL = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
QWEN = {"model_type": "qwen3", "num_key_value_heads": 2}
REMOTE = {"auto_map": {"AutoModelForCausalLM": "own.Model"}}
HYBRID = {"model_type": "qwen3_5_text"}
GEMMA4 = {"model_type": "gemma4_text", "vocab_size_per_layer_input": 100}
LONG_ROPE = {"type": "longrope", "short_factor": [1] * 8, "long_factor": [2] * 8}
ONE_WINDOW = ["full_attention", "sliding_attention"]


def model_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(MINIMAL | changes))
    return read_model_config(folder)


def generation_config(folder, **values):
    (folder / "generation_config.json").write_text(json.dumps(values))
    return read_generation_config(folder)


def test_an_old_config_gets_the_defaults_of_transformers(tmp_path):
    config = model_config(tmp_path, torch_dtype="float16", eos_token_id=2, rope_scaling=None)
    assert (config.kv_heads, config.head_dim, config.context_window) == (4, 16, 2048)
    assert (config.dtype, config.eos_ids, config.tied_head) == ("float16", {2}, False)
    assert pickle.loads(pickle.dumps(config)) == config


def test_a_new_config(tmp_path):
    config = model_config(tmp_path, dtype="bfloat16", eos_token_id=[0, 7], head_dim=32)
    assert (config.dtype, config.eos_ids, config.head_dim) == ("bfloat16", {0, 7}, 32)


@pytest.mark.parametrize(
    "changes",
    [
        REMOTE,
        REMOTE | {"architectures": ["LlamaForCausalLM"]},
        {"dual_chunk_attention_config": None, "is_causal": True, "rope_interleaved": False},
        {"sliding_window": 2048, "logit_scale": 1.0},
        {"sliding_window": 128, "use_sliding_window": False},
    ],
)
def test_settings_that_change_nothing_are_served(tmp_path, changes):
    assert model_config(tmp_path, **changes) == model_config(tmp_path)


@pytest.mark.parametrize("architecture", ["MistralForCausalLM", "MinistralForCausalLM"])
def test_ministral_has_its_window_where_the_config_says(tmp_path, architecture):
    changes = {"model_type": "ministral", "architectures": [architecture], "sliding_window": 8}
    config = model_config(tmp_path, **QWEN | changes, layer_types=ONE_WINDOW)
    assert [layer.window for layer in config.design.layers] == [None, 8]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2".*llama, mistral'),
        ({"model_type": "a\nb" * 1000}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config.*hqq"),
        ({"quantization_config": {"load_in_4bit": True}}, "load_in_4bit.*bitsandbytes"),
        ({"quantization": {"bits": 4}}, "quantization is.*MLX"),
        ({"model_type": "gemma3", "text_config": {"quantization_config": {"bits": 4}}}, "method"),
        (REMOTE | {"model_type": "own"}, 'model_type is "own"'),
        (REMOTE | {"architectures": ["OwnForCausalLM"]}, "architectures.*OwnForCausalLM"),
        (REMOTE | {"scale_emb": 12}, "scale_emb is 12"),
        (QWEN | {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        (QWEN | {"is_causal": False}, "is_causal is false"),
        (QWEN | {"model_type": "mixtral", "layer_types": ["mamba"] * 2}, "layer_types.*mamba"),
        (
            QWEN | {"model_type": "mixtral", "sliding_window": 8, "layer_types": ONE_WINDOW},
            "layer_types.*every layer",
        ),
        ({"sliding_window": 128}, "sliding_window is 128"),
        ({"attention_chunk_size": 128}, "attention_chunk_size"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"query_pre_attn_scalar": 4}, "query_pre_attn_scalar"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.rope_type is missing"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
        ({"model_type": "qwen2", "architectures": ["Qwen2Model"]}, "only Qwen2ForCausalLM"),
        ({"num_hidden_layers": 2**31 - 1}, "num_hidden_layers.*1024"),
        (QWEN | {"layer_types": ["linear_attention"] * 2}, "layer_types.*linear_attention"),
        (QWEN | {"layer_types": ["full_attention"]}, "layer_types.*must be 2"),
        (QWEN | {"model_type": "qwen3_moe", "mlp_only_layers": 1}, "mlp_only_layers"),
        (QWEN | {"model_type": "mixtral", "num_experts_per_tok": 9}, "per_tok is 9.* to 8"),
        (QWEN | {"model_type": "mistral", "sliding_window": 0}, "sliding_window is 0"),
        ({"model_type": "gemma3_text", "final_logit_softcapping": 30}, "final_logit_softcapping"),
        ({"model_type": "gemma3_text", "rope_parameters": {"factor": 2}}, "full_attention"),
        (
            {"model_type": "gemma3", "text_config": {"use_bidirectional_attention": True}},
            "text_config.use_bidirectional_attention",
        ),
        ({"model_type": "qwen4_text"}, 'model_type is "qwen4_text"'),
        ({"model_type": "mistral3", "text_config": QWEN}, "text_config.model_type.*ministral3"),
        (HYBRID | {"layer_types": ONE_WINDOW}, "layer_types.*or linear_attention"),
        (HYBRID | {"linear_num_key_heads": 5}, "linear_num_key_heads is 5"),
        (HYBRID | {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim is 1"),
        (HYBRID | {"output_gate_type": "sigmoid"}, "output_gate_type"),
        (HYBRID | {"attn_output_gate": False}, "attn_output_gate"),
        (HYBRID | {"partial_rotary_factor": 2}, "partial_rotary_factor is 2"),
        (GEMMA4 | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (GEMMA4 | {"num_kv_shared_layers": 1}, "num_kv_shared_layers is 1"),
        (GEMMA4 | {"per_layer_config": {"1": {"skip": ["mlp"]}}}, "per_layer_config"),
        (GEMMA4 | {"per_layer_config": {"2": {"head_dim": 8}}}, "per_layer_config"),
        (GEMMA4 | {"global_head_dim": 15}, "global_head_dim is 15"),
        (GEMMA4 | {"vocab_size_per_layer_input": 99}, "vocab_size_per_layer_input"),
        (QWEN | {"model_type": "gpt_oss", "swiglu_limit": 5}, "swiglu_limit is 5"),
        ({"model_type": "phi3", "rope_scaling": LONG_ROPE | {"long_factor": [2]}}, "long_factor"),
        ({"model_type": "phi3", "rope_scaling": LONG_ROPE | {"long_mscale": 1}}, "long_mscale"),
        ({"rope_theta": 1}, "rope_theta is 1"),
        ({"hidden_act": "gelu"}, "hidden_act.*gelu"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type.*dynamic"),
        (
            {"rope_parameters": {"rope_type": "longrope"}},
            "rope_parameters.rope_type.*longrope.*yarn",
        ),
        ({"rope_parameters": {"full_attention": {}}}, "rope_parameters.full_attention"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": "linear"}, "rope_scaling.*must be an object"),
        ({"rope_theta": float("nan")}, "rope_theta is NaN"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size.*whole number"),
        ({"num_attention_heads": 0}, "num_attention_heads is 0"),
        ({"num_attention_heads": 2**30}, "num_attention_heads.*1024"),
        ({"num_hidden_layers": True}, "num_hidden_layers is true"),
        ({"num_key_value_heads": 3}, "num_key_value_heads.*must divide"),
        ({"head_dim": 15}, "head_dim"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings.*true or false"),
        ({"eos_token_id": [2, 100]}, "eos_token_id.*below vocab_size"),
    ],
)
def test_what_is_unsupported_or_malformed_is_refused_by_name(tmp_path, changes, message):
    with pytest.raises(StartupError, match=message) as refusal:
        model_config(tmp_path, **changes)
    assert str(refusal.value).isprintable()
    assert len(str(refusal.value)) < len(str(tmp_path)) + 400


def test_generation_defaults(tmp_path):
    assert generation_config(tmp_path) == GenerationDefaults()
    values = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0, "repetition_penalty": 1.1}
    assert generation_config(tmp_path, eos_token_id=[1, 2], **values) == GenerationDefaults(
        frozenset({1, 2}), **values
    )
    assert generation_config(tmp_path, do_sample=False, temperature=0.6).temperature == 0
    assert generation_config(tmp_path, do_sample=True, top_k=-1) == GenerationDefaults(top_k=0)


def test_an_older_checkpoint_has_its_generation_defaults_in_the_config(tmp_path):
    model_config(tmp_path, do_sample=True, temperature=0.3)
    assert read_generation_config(tmp_path).temperature == 0.3
    assert generation_config(tmp_path).temperature is None


def test_generation_settings_that_are_not_applied_are_named(tmp_path, caplog):
    generation_config(tmp_path, num_beams=1, typical_p=0.5, suppress_tokens=[3])
    [warning] = caplog.messages
    assert warning.endswith("not applied: typical_p, suppress_tokens.")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", "0.7"),
        ("temperature", -1),
        ("top_p", 0),
        ("top_k", 1.5),
        ("min_p", float("nan")),
        ("repetition_penalty", 0),
        ("do_sample", "no"),
        ("eos_token_id", ["</s>"]),
    ],
)
def test_bad_generation_defaults_are_refused_by_name(tmp_path, name, value):
    with pytest.raises(StartupError, match=f"generation_config.json: {name} is"):
        generation_config(tmp_path, **{name: value})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(tmp_path, encoding):
    path = tmp_path / "file.json"
    path.write_bytes('\r\n{\r\n"a": "é"\r\n}\r\n\r\n'.encode(encoding))
    assert read_json(path) == {"a": "é"}


@pytest.mark.parametrize(
    "content", [None, b"", b'{"a": 1,}', b"[]", b'{"a": "\xe9"}', b"[" * 200_000], ids=range(6)
)
def test_bad_json_is_refused_with_the_files_name(tmp_path, content):
    path = tmp_path / "file.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(StartupError, match=r"file\.json"):
        read_json(path)


def test_finding_a_checkpoint_needs_no_torch():
    code = "import sys, pagewarden_engine.checkpoint.source; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
