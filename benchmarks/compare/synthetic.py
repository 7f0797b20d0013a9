"""Writes a model of a known shape with random weights, which runs as fast as a trained one.

OUTPUT is a .gguf file, or else a new folder, which gets safetensors. The folder and the BF16 and
F16 files hold the same weights, and llama-quantize makes the other types from either file. Q4_K_M
is written directly, as random blocks in llama-quantize's mix of types, which takes only seconds.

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

from benchmarks.compare.gguf_export import describe, finish, tensor_name, write_gguf
from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.random_weights import SHAPES, gain, write_config, write_random_checkpoint
from benchmarks.harness.saving import check_folder

_TOKENIZER_MODEL = "HuggingFaceTB/SmolLM3-3B"  # it has Llama 3's tokenizer, and is not gated
_SPLITTER = "llama-bpe"
_NAMED_TOKENS = {"bos_token": "<|begin_of_text|>", "eos_token": "<|end_of_text|>"}

# Where a block's float16 factors lie, and the values that give the weights of otherwise random
# bytes a mean of 0 and a deviation of 1.
_FACTORS = {
    Element.Q4_K: (slice(0, 4), [1 / 258, 7.5 / 258]),
    Element.Q6_K: (slice(208, 210), [1 / 1366]),
}


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("output", type=click.Path(path_type=Path), callback=check_folder)
@click.option("--shape", type=click.Choice(list(SHAPES)), default="llama-3.2-1b")
@click.option("--type", "kind", type=click.Choice(["BF16", "F16", "Q4_K_M"]), default="BF16")
def main(output: Path, shape: str, kind: str) -> None:
    if output.exists():
        raise click.ClickException(f"{output} exists already.")
    if output.suffix != ".gguf" and kind != "BF16":
        raise click.ClickException(f"A folder holds BF16. For {kind}, name a .gguf file.")
    tokenizer = Path(hf_hub_download(_TOKENIZER_MODEL, "tokenizer.json"))
    try:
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
            _write_blocks(describe(checkpoint, file, kind, _SPLITTER), sizes, checkpoint.layers)
        else:
            write_random_checkpoint(folder, shape, "cpu")
            if output.suffix == ".gguf":
                write_gguf(checkpoint, file, kind, _SPLITTER)
        (file if output.suffix == ".gguf" else folder).rename(output)


def random_blocks(
    rng: np.random.Generator, element: Element, outputs: int, inputs: int
) -> NDArray[np.uint8]:
    """A matrix that keeps activations near unit size."""
    weights, size = gguf.GGML_QUANT_SIZES[element]
    blocks = rng.integers(256, size=(outputs, inputs // weights, size), dtype=np.uint8)
    place, factors = _FACTORS[element]
    blocks[..., place] = (np.array(factors) * inputs**-0.5).astype(np.float16).view(np.uint8)
    return blocks.reshape(outputs, -1)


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
    head = "output.weight" if "lm_head.weight" in sizes else "token_embd.weight"
    for source, size in sizes.items():
        name = tensor_name(source, layers)
        if len(size) == 1:
            writer.add_tensor(name, np.full(size, gain(source), np.float32))
        elif size[1] % gguf.QK_K:
            raise BenchmarkError(f"Q4_K_M needs rows that are a multiple of 256, not {size[1]}.")
        else:
            element = Element.Q6_K if name == head or _is_sensitive(name, layers) else Element.Q4_K
            writer.add_tensor(name, random_blocks(rng, element, *size), raw_dtype=element)
    finish(writer)


def _is_sensitive(name: str, layers: int) -> bool:
    """llama-quantize gives these more bits: in the outer eighths, and every third layer between."""
    if not name.endswith(("attn_v.weight", "ffn_down.weight")):
        return False
    layer, first, end = int(name.split(".")[1]), layers // 8, 7 * layers // 8
    return not first <= layer < end or (layer - first) % 3 == 2


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.compare.synthetic")
