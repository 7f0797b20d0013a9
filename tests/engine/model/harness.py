"""Runs a checkpoint on the reference back end and on transformers, and edits its files."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from pagewarden_engine.backends.reference import ReferenceBackend
from pagewarden_engine.checkpoint.source import open_checkpoint
from pagewarden_engine.model.backend import StepLayout
from tests.support.checkpoints import TOKENIZER_SIZE
from tests.support.families import load_oracle
from tests.support.weights import load_model

PAGES = 256


def load(folder, *, pool_dtype=torch.float32, max_context=None, **flags):
    backend = ReferenceBackend(pool_dtype=pool_dtype)
    window = (
        max_context or open_checkpoint(str(folder), None, lambda *_: None).config.context_window
    )
    return backend, load_model(folder, backend, max_context=window, pages=PAGES, **flags)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(TOKENIZER_SIZE, size=count, dtype=np.int32)


def our_logits(folder, tokens, **options):
    backend, decoder = load(folder, **options)
    layout = StepLayout.alone(tokens, backend._pool.cache)
    return decoder.forward(backend.prepare(layout))


@torch.no_grad()
def their_logits(folder, tokens, rounded_to=torch.float32):
    model = load_oracle(folder)
    for parameter in model.parameters():
        parameter.copy_(parameter.to(rounded_to))
    return model(torch.tensor(tokens[None]).long()).logits[0]


def assert_close(actual, expected, tolerance=1e-3):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def edit_config(folder, **changes):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


def edit_tensors(folder, changes):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()} | changes
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, path)
