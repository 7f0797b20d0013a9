import gguf
import numpy as np
import pytest
from safetensors.torch import load_file

from benchmarks.compare.blueprints import qwen3_5, qwen3_moe
from benchmarks.compare.gguf_export import cached_gguf
from benchmarks.compare.synthetic import random_blocks, write_blueprint
from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.errors import BenchmarkError
from pagewarden_engine.checkpoint.gguf.checkpoint import GgufCheckpoint
from pagewarden_engine.model.decoder import parameter_shapes
from tests.support.checkpoints import TOKENIZER_SIZE, write_tiny_checkpoint


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "pagewarden"


def tiny(folder, **options):
    return Checkpoint.find(str(write_tiny_checkpoint(folder / "model", **options)))


def test_every_weight_is_written_and_rotary_pairs_are_adjacent(tmp_path):
    checkpoint = tiny(tmp_path, max_shard_size="100KB")
    source = {
        name: tensor.float().numpy()
        for shard in checkpoint.shards
        for name, tensor in load_file(shard).items()
    }
    written = {each.name: each.data for each in gguf.GGUFReader(cached_gguf(checkpoint)).tensors}
    assert len(checkpoint.shards) > 1
    assert len(written) == len(source)

    size = checkpoint.head_size
    paired = [row + offset for row in range(size // 2) for offset in (0, size // 2)]
    for letter, order in {"q": paired, "k": paired, "v": list(range(size))}.items():
        heads = source[f"model.layers.1.self_attn.{letter}_proj.weight"].reshape(-1, size, 64)
        expected = heads[:, order].reshape(-1, 64).astype(np.float16)
        np.testing.assert_array_equal(written[f"blk.1.attn_{letter}.weight"], expected, strict=True)


@pytest.mark.parametrize(("kind", "levels"), [("Q8_0", 200), ("Q4_0", 7)])
def test_a_quantized_file_holds_the_same_matrices(tmp_path, kind, levels):
    checkpoint = tiny(tmp_path)
    plain, quantized = (
        gguf.GGUFReader(cached_gguf(checkpoint, each)).tensors for each in ("F16", kind)
    )
    for expected, found in zip(plain, quantized, strict=True):
        matrix = kind if found.name.startswith("blk.") else "Q8_0"
        assert found.tensor_type.name == (matrix if expected.data.ndim == 2 else "F32")
        restored = gguf.dequantize(found.data, found.tensor_type)
        np.testing.assert_allclose(restored, expected.data, atol=abs(restored).max() / levels)


def test_rows_that_q8_0_cannot_group_are_refused(tmp_path):
    with pytest.raises(BenchmarkError, match="has 48"):
        cached_gguf(tiny(tmp_path, intermediate_size=48), "Q8_0")


def test_the_file_is_reused_until_the_weights_change(tmp_path, cache):
    checkpoint = tiny(tmp_path)
    path = cached_gguf(checkpoint)
    inode = path.stat().st_ino
    assert path.parent == cache
    assert cached_gguf(checkpoint).stat().st_ino == inode
    assert cached_gguf(tiny(tmp_path, seed=1)) != path


def test_scaled_rope_is_refused_and_leaves_nothing(tmp_path, cache):
    checkpoint = tiny(tmp_path)
    checkpoint.config["rope_parameters"] = {"rope_type": "linear", "factor": 2.0}
    with pytest.raises(BenchmarkError, match="linear"):
        cached_gguf(checkpoint)
    assert list(cache.iterdir()) == []


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K"])
def test_random_blocks_keep_activations_near_unit_size(kind):
    element = gguf.GGMLQuantizationType[kind]
    weights = gguf.dequantize(random_blocks(np.random.default_rng(0), element, 64, 4096), element)
    assert weights.shape == (64, 4096)
    assert (weights.mean() * 64, weights.std() * 64) == pytest.approx((0, 1), abs=0.03)


@pytest.mark.parametrize(
    "blueprint", [qwen3_moe(1, TOKENIZER_SIZE, experts=8), qwen3_5(4, TOKENIZER_SIZE)]
)
def test_a_blueprint_has_the_tensors_that_the_decoder_asks_for(tiny_model, tmp_path, blueprint):
    write_blueprint(tmp_path / "a.gguf", blueprint, tiny_model / "tokenizer.json")
    checkpoint = GgufCheckpoint(tmp_path / "a.gguf")
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors().items()}
    assert shapes == parameter_shapes(checkpoint.config)
