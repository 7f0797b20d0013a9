"""The decoder with adapters, against transformers with each one merged into its weights."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from pagewarden_engine.backends.reference import ReferenceBackend
from pagewarden_engine.checkpoint.adapter import Adapter
from pagewarden_engine.checkpoint.folder import FolderCheckpoint
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.backend import StepLayout
from pagewarden_engine.model.decoder import load_decoder
from pagewarden_engine.model.weights import Weights
from pagewarden_engine.protocol.cache import CacheSpec
from pagewarden_engine.protocol.layer_caches import layer_caches
from tests.engine.model.harness import PAGES, assert_close, random_tokens
from tests.support.families import load_oracle, write_family

TOKENS, RANK = random_tokens(24), 2


def write_adapter(folder, base, shapes):
    """Returns it, and what it adds to each module's weight."""
    generator, tensors, changes = torch.Generator().manual_seed(len(shapes)), {}, {}
    for module, (outputs, inputs) in shapes.items():
        down = torch.randn(RANK, inputs, generator=generator) * inputs**-0.5
        up = torch.randn(outputs, RANK, generator=generator) * 0.3
        tensors[f"base_model.model.{module}.lora_A.weight"] = down
        tensors[f"base_model.model.{module}.lora_B.weight"] = up
        changes[module] = up @ down
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return Adapter(folder.name, folder, base), changes


@pytest.mark.parametrize("family", ["phi3", "qwen3_next", "qwen3_5", "gemma4", "gemma4_moe"])
@torch.no_grad()
def test_every_linear_module_can_be_adapted(tmp_path, family):
    base = FolderCheckpoint(write_family(tmp_path / "base", family, window=20))
    every = {
        name: module.weight.shape
        for name, module in load_oracle(base.folder).named_modules()
        if isinstance(module, torch.nn.Linear) and "router" not in name
    }
    some = dict(list(every.items())[1::3])
    adapters, changes = zip(
        write_adapter(tmp_path / "some", base, some),
        write_adapter(tmp_path / "every", base, every),
        strict=True,
    )
    cache = CacheSpec(16, layer_caches(base.config, 512))
    backend = ReferenceBackend(pool_dtype=torch.float32)
    decoder = load_decoder(base.config, Weights(base), backend, 512, adapters=adapters)
    backend.allocate_pool(cache, PAGES)

    for number, merged in enumerate([{}, *changes]):
        oracle = load_oracle(base.folder)
        for module, change in merged.items():
            oracle.get_submodule(module).weight += change
        expected = oracle(torch.tensor(TOKENS[None]).long()).logits[0, 5::3]
        layout = StepLayout.alone(TOKENS, cache)
        layout = replace(layout, adapters=np.int32([number]), logit_rows=layout.logit_rows[5::3])
        assert_close(decoder.forward(backend.prepare(layout)), expected)


@pytest.mark.parametrize(
    ("module", "shape", "message"),
    [
        ("model.layers.0.self_attn.q_proj", (64, 64), r"q_proj.* is \[96, 64\]"),
        ("model.layers.2.self_attn.q_proj", (96, 64), r"layers\.2.*not a projection"),
        ("model.layers.1.mlp.gate", (10, 64), r"mlp\.gate\.weight"),
        ("model.layers.1.mlp.experts.0.up_proj", (40, 64), r"experts\.0\.up_proj"),
    ],
)
def test_a_pair_with_no_place_is_refused_before_any_weight_is_read(
    tmp_path, module, shape, message
):
    base = FolderCheckpoint(write_family(tmp_path / "base", "qwen3_moe"))
    adapter, _ = write_adapter(tmp_path / "stray", base, {module: shape})
    weights = Weights(base, on_progress=lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(StartupError, match=f"stray.*{message}"):
        load_decoder(base.config, weights, ReferenceBackend(), 512, adapters=[adapter])
