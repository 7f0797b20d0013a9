"""How far the engine's next-token distributions are from those of transformers in float32.

The text is English prose from Python's language reference, which every Python holds. At each
position, the KL divergence of the engine from transformers is taken over the whole vocabulary, in
nats. The API gives only the likeliest tokens, so the engine runs in this process: the CPU kernels
with their float16 cache, over the weights as stored and quantized to int8.
"""

import platform
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness.checkpoint import Checkpoint
from benchmarks.harness.command import model_option, progress, threads_option
from benchmarks.harness.prose import prose
from benchmarks.harness.saving import json_option, save
from benchmarks.harness.table import table
from pagewarden_engine.backends.cpu.backend import CpuBackend
from pagewarden_engine.backends.cpu.quantization import quantize
from pagewarden_engine.checkpoint.folder import FolderCheckpoint
from pagewarden_engine.checkpoint.source import open_checkpoint
from pagewarden_engine.errors import StartupError
from pagewarden_engine.model.backend import StepLayout
from pagewarden_engine.model.decoder import load_decoder
from pagewarden_engine.model.weights import Weights
from pagewarden_engine.protocol.cache import CacheSpec

_PAGE_SIZE = 16


@dataclass(frozen=True, slots=True)
class Divergence:
    mean: float
    largest: float
    same_top_token: float  # share of positions


@click.command(help=__doc__, context_settings={"show_default": True})
@model_option
@threads_option
@click.option("--tokens", type=click.IntRange(1, 2048), default=1024, help="Of the text.")
@json_option
def main(model: str, threads: int, tokens: int, json_path: Path | None) -> None:
    try:
        checkpoint = open_checkpoint(model, None, lambda *_: None)
    except StartupError as error:
        raise click.ClickException(str(error)) from None
    files = Checkpoint.find(model)
    folder, ids = (
        files.folder,
        files.encode(prose())[: min(tokens, checkpoint.config.context_window)],
    )
    progress("Running transformers")
    expected = _oracle_logits(folder, ids, threads)
    results = {}
    for name, int8 in (("16-bit", False), ("int8", True)):
        progress(f"Running the engine, {name}")
        results[name] = divergence(expected, _engine_logits(folder, ids, threads, int8))

    rows = [["Weights", "Mean KL", "Largest", "Same top token"]]
    for name, each in results.items():
        rows.append([name, f"{each.mean:.2g}", f"{each.largest:.2g}", f"{each.same_top_token:.1%}"])
    python = platform.python_version()
    click.echo(f"{model}, on {len(ids):,} tokens of Python {python}'s reference.\n\n{table(rows)}")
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


@torch.no_grad()
def _oracle_logits(folder: Path, ids: list[int], threads: int) -> torch.Tensor:
    torch.set_num_threads(threads)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits: torch.Tensor = oracle(torch.tensor([ids]), use_cache=False).logits[0]
    return logits


def _engine_logits(folder: Path, ids: list[int], threads: int, int8: bool) -> torch.Tensor:
    torch.set_num_threads(1)  # its threads would spin against the kernels'
    checkpoint, backend = FolderCheckpoint(folder), CpuBackend(threads)
    config, weights = (
        checkpoint.config,
        Weights(
            checkpoint,
            quantize="int8" if int8 else "none",
            quantizer=partial(quantize, backend.device),
        ),
    )
    decoder = load_decoder(config, weights, backend, len(ids))
    cache = CacheSpec(_PAGE_SIZE, config.layers, config.kv_heads, config.head_dim)
    pages = cache.pages_for(len(ids))
    backend.allocate_pool(cache, pages)
    layout = StepLayout(
        tokens=np.array(ids, np.int32),
        starts=np.zeros(1, np.int32),
        lengths=np.array([len(ids)], np.int32),
        page_tables=np.arange(pages, dtype=np.int32)[None],
        logit_rows=np.arange(len(ids), dtype=np.int32),
    )
    return torch.from_numpy(decoder.forward(backend.prepare(layout)))


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.quality.accuracy")
