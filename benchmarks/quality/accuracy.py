"""How far the engine's next-token distributions are from those of float32 arithmetic.

--model is the original, in safetensors. It gets a row as stored, with bfloat16 activations, and for
each --quantize. QUANTIZED are GGUF files or folders that were made from it, and get a row each.

The text is English prose from Python's language reference, which every Python holds. A figure is
the KL divergence over the whole vocabulary, in nats, as the mean over every position. It is taken
from two references: transformers in float32 on the original, and the reference back end in float32
on the row's own weights, dequantized. llama.cpp gets the same file, tokens and reference.

The API gives only the likeliest tokens, so the CPU kernels run in this process.
"""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import click
import numpy as np
import torch

from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.command import model_option, progress, threads_option
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.prose import prose
from benchmarks.harness.saving import json_option, save
from benchmarks.harness.table import table
from benchmarks.quality import logits
from pagewarden_engine.backends.cpu.backend import CpuBackend
from pagewarden_engine.checkpoint.source import open_checkpoint
from pagewarden_engine.errors import StartupError


@dataclass(frozen=True, slots=True)
class Divergence:
    mean: float
    largest: float
    same_top_token: float  # share of positions


@dataclass(frozen=True, slots=True)
class Variant:
    model: str
    quantize: str = "none"
    bfloat16_rows: bool = False


@dataclass(frozen=True, slots=True)
class Accuracy:
    """Each is from the original, unless it is from the same weights."""

    ours: Divergence
    from_same_weights: Divergence
    int8_cache: Divergence
    int8_cache_from_same_weights: Divergence
    float32: Divergence  # what the weights alone cost
    llama: Divergence | None


@click.command(help=__doc__, context_settings={"show_default": True})
@click.argument("quantized", nargs=-1, type=click.Path(exists=True))
@model_option
@click.option(
    "--llama-build",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    help="The folder that CMake built llama.cpp in, to compare with. Needs a C compiler.",
)
@click.option("--original/--no-original", default=True, help="Whether --model gets its rows.")
@threads_option
@click.option("--tokens", type=click.IntRange(1, 2048), default=1024, help="Of the text.")
@json_option
def main(
    quantized: Sequence[str],
    model: str,
    llama_build: Path | None,
    original: bool,
    threads: int,
    tokens: int,
    json_path: Path | None,
) -> None:
    own = {
        "16-bit": Variant(model),
        "bfloat16 activations": Variant(model, bfloat16_rows=True),
        "int8": Variant(model, "int8"),
        "int4": Variant(model, "int4"),
    }
    try:
        CpuBackend(1, bfloat16_rows=True)
    except ValueError as error:
        progress(f"No row for bfloat16 activations: {error}")
        del own["bfloat16 activations"]
    variants = (own if original else {}) | {path: Variant(path) for path in quantized}
    try:
        window = open_checkpoint(model, None, lambda *_: None).config.context_window
        files = Checkpoint.find(model)
        ids = files.encode(prose())[: min(tokens, window)]
        progress("Running transformers")
        expected = logits.from_transformers(files.folder, ids, threads)
        results = {}
        for name, variant in variants.items():
            progress(f"Running {name}")
            results[name] = _measure(variant, expected, ids, threads, llama_build)
    except (StartupError, BenchmarkError) as error:
        raise click.ClickException(str(error)) from None

    python = platform.python_version()
    click.echo(f"{model}, on {len(ids):,} tokens of Python {python}'s reference.\n")
    click.echo(_to_markdown(results))
    figures = {name: asdict(each) for name, each in results.items()}
    save(json_path, {"model": model, "tokens": len(ids), "python": python, "divergence": figures})


def divergence(expected: torch.Tensor, found: torch.Tensor) -> Divergence:
    """Both are logits, [positions, vocabulary]."""
    nats = []
    for truth, guess in zip(expected, found, strict=True):
        # float32's own rounding would be as large as the divergence at 16 bits.
        log_p, log_q = truth.double().log_softmax(0), guess.double().log_softmax(0)
        nats.append(float(log_p.exp() @ (log_p - log_q)))
    same = expected.argmax(1) == found.argmax(1)
    return Divergence(float(np.mean(nats)), float(np.max(nats)), float(same.double().mean()))


def _measure(
    variant: Variant, expected: torch.Tensor, ids: list[int], threads: int, llama_build: Path | None
) -> Accuracy:
    checkpoint, path = open_checkpoint(variant.model, None, lambda *_: None), Path(variant.model)
    if checkpoint.config.vocab_size != expected.shape[1]:
        raise BenchmarkError(f"{path} was not made from --model: it has another vocabulary.")
    exact = logits.from_reference(checkpoint, variant.quantize, ids, threads)
    ours, int8_cache = logits.from_kernels(
        checkpoint, variant.quantize, variant.bfloat16_rows, ids, threads
    )
    llama = None
    if llama_build and path.is_file():
        llama = divergence(expected, logits.from_llama(llama_build, path, ids, threads))
    return Accuracy(
        ours=divergence(expected, ours),
        from_same_weights=divergence(exact, ours),
        int8_cache=divergence(expected, int8_cache),
        int8_cache_from_same_weights=divergence(exact, int8_cache),
        float32=divergence(expected, exact),
        llama=llama,
    )


def _to_markdown(results: Mapping[str, Accuracy]) -> str:
    columns = ["Weights", "pagewarden", "Largest", "Same top token", "The int8 cache adds"]
    same, original = [columns], [[*columns, "Float32 arithmetic", "llama.cpp", "Over llama.cpp"]]
    for name, each in results.items():
        label, llama = Path(name).name, each.llama
        same.append([label, *_cells(each.from_same_weights, each.int8_cache_from_same_weights)])
        theirs = [f"{llama.mean:.3g}", f"{each.ours.mean / llama.mean:.3f}"] if llama else ["", ""]
        original.append(
            [label, *_cells(each.ours, each.int8_cache), f"{each.float32.mean:.3g}", *theirs]
        )
    return (
        f"Mean KL divergence from float32 arithmetic on the same weights.\n\n{table(same)}\n\n"
        f"Mean KL divergence from the original.\n\n{table(original)}"
    )


def _cells(ours: Divergence, int8_cache: Divergence) -> list[str]:
    added = int8_cache.mean - ours.mean
    return [f"{ours.mean:.3g}", f"{ours.largest:.2g}", f"{ours.same_top_token:.1%}", f"{added:.2g}"]


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.quality.accuracy")
