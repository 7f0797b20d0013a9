"""Every family on the GPU back ends, against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from pagewarden_engine.backends.cuda import triton_attention
from pagewarden_engine.backends.cuda.backend import CudaBackend
from pagewarden_engine.backends.cuda.self_check import find_mismatch
from pagewarden_engine.backends.reference import ReferenceBackend
from pagewarden_engine.checkpoint.config import read_model_config
from pagewarden_engine.model.backend import StepLayout
from pagewarden_engine.protocol.options import RequestSpec, SamplingOptions
from tests.gpu.engine_harness import (
    assemble_on,
    assert_greedy,
    generate,
    require_attention,
    scheduler_for,
    worker_config,
)
from tests.support.families import FAMILIES, write_family
from tests.support.weights import load_model

WINDOW = 3
TOKENS = np.int32([40, 300, 7, 121, 88, 215])


def prefill_and_decode(folder, backend):
    decoder = load_model(folder, backend, max_context=8, page_size=256, pages=1, dtype="float16")
    logits = []
    for start, length in ((0, 5), (5, 1)):
        fields = (TOKENS[start : start + length], [start], [length], [[0]], range(length))
        logits.append(decoder.forward(backend.prepare(StepLayout(*map(np.int32, fields)))))
    return torch.cat(logits).cpu()


@pytest.mark.parametrize("attention", ["triton", "flash-attn"])
@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_the_reference(device, tmp_path, family, attention):
    require_attention(attention)
    folder = write_family(tmp_path, family, window=WINDOW)
    actual = prefill_and_decode(folder, CudaBackend(device, torch.float16, attention))
    expected = prefill_and_decode(folder, ReferenceBackend())
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)


@pytest.mark.parametrize(("family", "graphs"), [("gemma3", True), ("mixtral", False)])
def test_a_worker_starts_and_says_if_it_has_no_graphs(any_gpu, tmp_path, family, graphs):
    folder = write_family(tmp_path, family, window=WINDOW)
    config = worker_config(folder, max_running=1, step_tokens=2, max_context=8)
    runner, ready = assemble_on(any_gpu, config)
    assert ready.kernels.endswith("CUDA graphs" if graphs else "no graphs")
    assert ["mixture of experts" in each for each in ready.warnings] == ([] if graphs else [True])

    specs = [RequestSpec(([9, 40],), 4, sampling=SamplingOptions(temperature=0))]
    (request,) = generate(runner.run, scheduler_for(ready), specs)
    assert_greedy(folder, [9, 40], request.choices[0].output)


def test_the_self_check_catches_an_ignored_window(any_gpu, tmp_path, monkeypatch):
    attend = triton_attention.attend

    def faulty(qkv, keys, values, batch, spec):
        return attend(qkv, keys, values, batch, replace(spec, window=None))

    monkeypatch.setattr(triton_attention, "attend", faulty)
    model = read_model_config(write_family(tmp_path, "mistral", window=4096))
    backend = CudaBackend(any_gpu.device, torch.float16, "triton")
    assert "off the reference" in find_mismatch(any_gpu, backend, model, torch.float16, 16, 24)
