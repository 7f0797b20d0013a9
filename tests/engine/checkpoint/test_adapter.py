"""Reading what PEFT saves, and refusing by name what is not plain LoRA."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from peft import PeftModel
from safetensors.torch import load_file, save_file

from pagewarden_engine.checkpoint.folder import FolderCheckpoint
from pagewarden_engine.checkpoint.source import open_adapter
from pagewarden_engine.errors import StartupError
from tests.support.adapters import write_adapter
from tests.support.families import load_oracle
from tests.support.hub import MODEL, files_of, serving

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def saved(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    return write_adapter(tiny_model, folder, target_modules=["q_proj", "lm_head"])


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "adapter")


@pytest.fixture
def open_one(tiny_model):
    return lambda source: open_adapter("a", str(source), FolderCheckpoint(tiny_model), print)


@pytest.fixture
def assert_refused(open_one):
    def assert_refused(source, message):
        with pytest.raises(StartupError, match=message) as refusal:
            open_one(source).read()
        assert str(refusal.value).isprintable()

    return assert_refused


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def edit_tensors(folder, changes):
    tensors = {name: each.clone() for name, each in load_file(folder / WEIGHTS).items()} | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / WEIGHTS)


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": torch.float16, "use_rslora": True, "r": 5},
        {"dtype": torch.bfloat16, "target_modules": ["up_proj"], "layers_to_transform": [1]},
        {"dtype": torch.float64, "target_modules": r".*\.[kv]_proj", "init_lora_weights": False},
        {"dtype": torch.float8_e4m3fn},
        {
            "rank_pattern": {"^model.layers.0.mlp.up_proj": 1, "(k|v)_proj": 7, "proj": 9},
            "alpha_pattern": {r"layers\.1\..*": 3, "o_proj": 0.5},
        },
    ],
)
@pytest.mark.filterwarnings("ignore:The following rank_pattern keys")
def test_each_update_is_pefts(tiny_model, tmp_path, open_one, settings):
    adapter = open_one(write_adapter(tiny_model, tmp_path, **settings))
    model = PeftModel.from_pretrained(load_oracle(tiny_model), tmp_path).base_model.model
    expected = {
        f"{name}.weight": module.get_delta_weight("default").detach().numpy()
        for name, module in model.named_modules()
        if hasattr(module, "lora_A")
    }
    factors = pickle.loads(pickle.dumps(adapter)).read()
    assert factors.keys() == expected.keys()
    for name, (down, up) in factors.items():
        assert down.dtype == up.dtype == np.float32
        np.testing.assert_allclose(up @ down, expected[name], atol=1e-6)
    assert adapter.loaded_size == sum(down.nbytes + up.nbytes for down, up in factors.values())


def test_the_digest_follows_the_factors(folder, open_one):
    first = open_one(folder).digest()
    edit_config(folder, lora_dropout=0.5)
    assert open_one(folder).digest() == first
    edit_config(folder, lora_alpha=9)
    assert open_one(folder).digest() != first


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("peft_type", "IA3", "only LORA"),
        ("use_dora", True, "DoRA"),
        ("modules_to_save", ["lm_head"], "trained whole"),
        ("bias", "lora_only", "trained biases"),
        ("lora_bias", True, "trained biases"),
        ("trainable_token_indices", [0], "trainable tokens"),
        ("alora_invocation_tokens", [5, 6], "activated LoRA"),
        ("layer_replication", [[0, 2], [1, 2]], "layer replication"),
        ("target_parameters", ["mlp.experts.down_proj"], "stacked experts"),
        ("init_lora_weights", "pissa_niter_4", "changed base"),
        ("init_lora_weights", "loftq", "changed base"),
        ("next_years_variant", {"on": 1}, "only plain LoRA"),
        ("r", 0, "whole number"),
        ("lora_alpha", "8", "must be a number"),
        ("alpha_pattern", {"(.*)*x": 1}, "too intricate"),
        ("rank_pattern", {"q_proj[": 1}, "not a regular expression"),
    ],
)
def test_a_setting_is_refused_by_name(folder, assert_refused, name, value, message):
    edit_config(folder, **{name: value})
    assert_refused(folder, f"{name}.*{message}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "lacks its other half"),
        ({f"{QUERY}.lora_A.weight": torch.ones(3, 64)}, "has rank 3, .* give it 4"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 64, 1)}, "only matrices"),
        ({f"{QUERY}.lora_A.weight": torch.ones(4, 64).int()}, "has type I32"),
        ({f"{QUERY}.lora_A.weight": torch.full((4, 64), torch.nan)}, "not a finite number"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(64)}, "DoRA"),
        ({f"{QUERY}.base_layer.bias": torch.ones(64)}, "trained bias"),
        ({"base_model.model.model.norm.weight": torch.ones(64)}, "saved whole"),
        ({"base_model.model.lm_head.base_layer.weight": torch.ones(320, 64)}, "not the head of"),
        ({"base_model.model.lm_head.base_layer.weight": torch.ones(321, 64)}, "not the head of"),
    ],
)
def test_a_tensor_is_refused_by_name(folder, assert_refused, changes, message):
    edit_tensors(folder, changes)
    assert_refused(folder, message)


def test_an_adapted_embedding_is_refused(tiny_model, tmp_path, assert_refused):
    write_adapter(tiny_model, tmp_path, target_modules=["embed_tokens"])
    assert_refused(tmp_path, "embed_tokens.* embedding, which is not supported")


def test_a_multimodal_models_adapter_gives_its_text_part(folder, open_one):
    tensors = {
        f"base_model.model.model.{module}.lora_{half}.weight": torch.ones(4, 4)
        for module in ("language_model.layers.0.mlp.up_proj", "vision_tower.fc1")
        for half in "AB"
    }
    save_file(tensors, folder / WEIGHTS)
    assert list(open_one(folder).read()) == ["model.layers.0.mlp.up_proj.weight"]


def test_files_that_are_not_an_adapter(folder, tiny_model, assert_refused):
    assert_refused(tiny_model, "not a PEFT adapter")
    assert_refused(folder / WEIGHTS, "not a folder")
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1])
    assert_refused(folder, "truncated")
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    assert_refused(folder, "only pickled weights")


def test_from_the_hub_and_then_from_its_cache(
    folder, tmp_path, monkeypatch, open_one, assert_refused
):
    digest, whole = open_one(folder).digest(), files_of(folder) | {"optimizer.pt": b"o"}
    edit_config(folder, use_dora=True)
    with serving(files_of(folder), tmp_path / "cache", monkeypatch) as hub:
        assert_refused("owner/other", "--adapter owner/other is neither a folder nor")
        assert_refused(MODEL, "DoRA")
        assert hub.requested == {CONFIG}
        hub.commit, hub.files = "d" * 40, whole
        assert open_one(MODEL).digest() == digest
        assert hub.requested == {CONFIG, WEIGHTS}
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert open_one(MODEL).digest() == digest
