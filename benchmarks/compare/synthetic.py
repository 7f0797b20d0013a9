"""Writes a model of a known shape with random weights, which runs as fast as a trained one.

OUTPUT is a .gguf file, or else a new folder, which gets safetensors. The folder and the BF16 and
F16 files hold the same weights, and llama-quantize makes the other types from either file. Q4_K_M
is written directly, as random blocks in llama-quantize's mix of types, which takes only seconds.
The Qwen shapes, a mixture of experts and a recurrent model, come only as that.

The vocabulary is Llama 3's, from the hub, cut to the shape's size.
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

import click
import gguf
import numpy as np
from gguf import GGMLQuantizationType as Element
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

from benchmarks.compare.blueprints import BLUEPRINTS, Blueprint
from benchmarks.compare.gguf_export import begin, describe, finish, tensor_name, write_gguf
from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.random_weights import (
    FINAL_GAIN,
    SHAPES,
    write_config,
    write_random_checkpoint,
)
from benchmarks.harness.saving import check_folder

_TOKENIZER_MODEL = "HuggingFaceTB/SmolLM3-3B"  # it has Llama 3's tokenizer, and is not gated
_SPLITTER = "llama-bpe"
_NAMED_TOKENS = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}
_EMBEDDING = "token_embd.weight"
_KEPT_AS_FLOATS = ("ffn_gate_inp.weight", "ssm_conv1d.weight")
_SENSITIVE = ("attn_v.weight", "attn_qkv_gate.weight", "ffn_down.weight", "ffn_down_exps.weight")
_DECAY = -0.05  # a recurrent state then remembers some tens of tokens

# Where a block's float16 factors lie, and the values that give the weights of otherwise random
# bytes a mean of 0 and a deviation of 1.
_FACTORS = {
    Element.Q4_K: (slice(0, 4), [1 / 258, 7.5 / 258]),
    Element.Q6_K: (slice(208, 210), [1 / 1366]),
}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("output", type=click.Path(path_type=Path), callback=check_folder)
@click.option("--shape", type=click.Choice([*SHAPES, *BLUEPRINTS]), default="llama-3.2-1b")
@click.option("--type", "kind", type=click.Choice(["BF16", "F16", "Q4_K_M"]), default="BF16")
def main(output: Path, shape: str, kind: str) -> None:
    if output.exists():
        raise click.ClickException(f"{output} exists already.")
    if output.suffix != ".gguf" and kind != "BF16":
        raise click.ClickException(f"A folder holds BF16. For {kind}, name a .gguf file.")
    if shape in BLUEPRINTS and kind != "Q4_K_M":
        raise click.ClickException(f"{shape} is written only with --type Q4_K_M.")
    tokenizer = Path(hf_hub_download(_TOKENIZER_MODEL, "tokenizer.json"))
    try:
        if shape in BLUEPRINTS:
            write_blueprint(output, BLUEPRINTS[shape], tokenizer)
        else:
            write_model(output, shape, kind, tokenizer)
    except BenchmarkError as error:
        raise click.ClickException(str(error)) from None


def write_model(output: Path, shape: str, kind: str, tokenizer: Path) -> None:
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        folder, file = Path(scratch, "model"), Path(scratch, "model.gguf")
        folder.mkdir()
        _write_tokenizer(folder, tokenizer, SHAPES[shape]["vocab_size"])
        sizes = write_config(folder, shape)
        checkpoint = Checkpoint.find(str(folder))
        if kind == "Q4_K_M":
            sizes = {tensor_name(name, checkpoint.layers): size for name, size in sizes.items()}
            _write_blocks(describe(checkpoint, file, kind, _SPLITTER), sizes, checkpoint.layers)
        else:
            write_random_checkpoint(folder, shape, "cpu")
            if output.suffix == ".gguf":
                write_gguf(checkpoint, file, kind, _SPLITTER)
        (file if output.suffix == ".gguf" else folder).rename(output)


def write_blueprint(output: Path, blueprint: Blueprint, tokenizer: Path) -> None:
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        folder, file = Path(scratch), Path(scratch, "model.gguf")
        _write_tokenizer(folder, tokenizer, blueprint.vocab_size)
        vocabulary = Checkpoint(folder, {"vocab_size": blueprint.vocab_size})
        writer = begin(vocabulary, file, blueprint.architecture, "Q4_K_M", _SPLITTER)
        for key, value in blueprint.settings.items():
            kind = gguf.GGUFValueType.get_type(value)
            kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else kind
            writer.add_key_value(f"{blueprint.architecture}.{key}", value, kind)
        _write_blocks(writer, blueprint.tensors, blueprint.layers)
        file.rename(output)


def random_blocks(
    rng: np.random.Generator, element: Element, *shape: int, deviation: float | None = None
) -> NDArray[np.uint8]:
    """A matrix, or a stack of them. By default it keeps activations near unit size."""
    (weights, size), (*outputs, inputs) = gguf.GGML_QUANT_SIZES[element], shape
    blocks = rng.integers(256, size=(*outputs, inputs // weights, size), dtype=np.uint8)
    place, factors = _FACTORS[element]
    scaled = np.array(factors) * (deviation or inputs**-0.5)
    blocks[..., place] = scaled.astype(np.float16).view(np.uint8)
    return blocks.reshape(*outputs, -1)


def _write_tokenizer(folder: Path, source: Path, size: int) -> None:
    """Keeps the earliest tokens, which are the commonest, and all the added ones after them."""
    spec = json.loads(source.read_bytes())
    model, ordinary = spec["model"], size - len(spec["added_tokens"])
    kept = model["vocab"] = {text: id_ for text, id_ in model["vocab"].items() if id_ < ordinary}
    model["merges"] = [pair for pair in model["merges"] if {*pair, "".join(pair)} <= kept.keys()]
    for token, added in enumerate(spec["added_tokens"], len(kept)):
        added["id"] = token
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(_NAMED_TOKENS))


def _write_blocks(
    writer: gguf.GGUFWriter, sizes: Mapping[str, tuple[int, ...]], layers: int
) -> None:
    rng = np.random.default_rng(0)
    head = "output.weight" if "output.weight" in sizes else _EMBEDDING
    for name, size in sizes.items():
        if len(size) == 1:
            writer.add_tensor(name, np.full(size, _constant(name), np.float32))
        elif name.endswith(_KEPT_AS_FLOATS):
            writer.add_tensor(name, rng.standard_normal(size, np.float32) * size[-1] ** -0.5)
        elif size[-1] % gguf.QK_K:
            raise BenchmarkError(f"Q4_K_M needs rows that are a multiple of 256, not {size[-1]}.")
        else:
            element = Element.Q6_K if name == head or _is_sensitive(name, layers) else Element.Q4_K
            # Or else attention's mean would drown a token's own row, and all would take one route.
            deviation = 1 if name == _EMBEDDING != head else None
            blocks = random_blocks(rng, element, *size, deviation=deviation)
            writer.add_tensor(name, blocks, raw_dtype=element)
    finish(writer)


def _constant(name: str) -> float:
    if name.endswith("ssm_a"):
        return _DECAY
    return FINAL_GAIN if name == "output_norm.weight" else 1


def _is_sensitive(name: str, layers: int) -> bool:
    """llama-quantize gives these more bits: in the outer eighths, and every third layer between."""
    if not name.endswith(_SENSITIVE):
        return False
    layer, first, end = int(name.split(".")[1]), layers // 8, 7 * layers // 8
    return not first <= layer < end or (layer - first) % 3 == 2


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.compare.synthetic")
