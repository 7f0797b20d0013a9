"""Compiles what the launchers would launch, for a GPU that need not be here, and prints JSON.

Usage: python -m tests.gpu.compile_kernels CAPABILITY PART..., with TRITON_INTERPRET unset.
"""

import json
import sys
from dataclasses import fields, replace
from functools import partial
from types import SimpleNamespace
from typing import get_args

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from pagewarden_engine.backends.cuda.backend import CudaBackend
from pagewarden_engine.checkpoint.design import Activation, DeltaRule
from pagewarden_engine.model.backend import AttentionSpec, LowRank
from pagewarden_engine.model.rope import rotary_table
from pagewarden_engine.protocol.cache_layout import Keys
from tests.gpu.attention_cases import cache_of, shuffled_layout
from tests.gpu.test_kernels_delta import delta_spec, row_width

# Batch sizes, table widths and lane counts of 1, of multiples of 16, and of neither.
STEPS = [[(0, 1)], [(3, 1), (0, 5)], [(230, 1)] * 16 + [(0, 16)], [(4095, 1)] * 3, [(7, 2)]]


def rows(batch, width):
    return torch.empty((len(batch.tokens), width), dtype=torch.bfloat16)


def floats(*shape):
    return np.zeros(shape, np.float32)


def batches(backend, cache):
    backend.allocate_pool(cache, 1)
    for spans in STEPS:
        states = np.zeros((len(spans), 2, cache.state_pages), np.int32)
        layout = replace(shuffled_layout(spans, 16), adapters=np.ones(len(spans), np.int32))
        batch = backend.prepare(replace(layout, states=states if cache.state_pages else None))
        yield from (batch, misaligned(batch))


def misaligned(batch):
    tensors = {field.name: getattr(batch, field.name) for field in fields(batch)}
    moved = {
        name: tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor)
        for name, tensor in tensors.items()
        if torch.is_tensor(tensor)
    }
    return replace(batch, **moved)


def attention(backend, heads, kv_heads, head_dim, turning=None, query_scales=None, **options):
    rotary = replace(rotary_table(turning or head_dim, 1e4, None, 16), query_scales=query_scales)
    specs = [
        AttentionSpec(layer, heads, kv_heads, head_dim, 0.1, rotary, **options) for layer in (0, 1)
    ]
    width = (heads + 2 * kv_heads * specs[0].stores) * head_dim
    for batch in batches(backend, cache_of(torch.bfloat16, *[Keys(kv_heads, head_dim)] * 2)):
        for spec in specs:
            backend.attention(spec)(rows(batch, width), batch)


def dense(backend, hidden, intermediate, activations=("silu",)):
    for batch in batches(backend, cache_of(torch.bfloat16, Keys(1, 16))):
        for update in (None, rows(batch, hidden)):
            backend.add_norm(floats(hidden), 1e-5)(rows(batch, hidden), update)
        for activation in activations:
            backend.gate(*rows(batch, 2 * intermediate).chunk(2, dim=1), activation)


def recurrence(backend):
    rule = DeltaRule(16, 32, 128, 128, 4)
    for batch in batches(backend, cache_of(torch.bfloat16, rule, rule, Keys(4, 256))):
        for layer in (0, 1):
            backend.delta_rule(delta_spec(layer, rule))(rows(batch, row_width(rule)), batch)


def adapters(backend):
    for batch in batches(backend, cache_of(torch.bfloat16, Keys(1, 16))):
        for number in (1, 15):
            update = LowRank(number, 4096, floats(24, 4096), floats(1024, 24))
            backend.low_rank([update], on_wanted=False)(rows(batch, 4096), rows(batch, 6144), batch)


PARTS = {
    "llama-3-8b": partial(attention, heads=32, kv_heads=8, head_dim=128),
    "smollm2-135m": partial(attention, heads=9, kv_heads=3, head_dim=64),
    "wide-heads": partial(
        attention, heads=8, kv_heads=4, head_dim=256, window=1024, score_cap=50.0, turning=64,
        query_scales=floats(16), sinks=floats(8),
    ),
    "widest-heads": partial(attention, heads=16, kv_heads=2, head_dim=512, stores=False),
    "rows": partial(dense, hidden=4096, intermediate=14336, activations=get_args(Activation)),
    "narrow-rows": partial(dense, hidden=576, intermediate=1536),
    "recurrence": recurrence,
    "adapters": adapters,
}  # fmt: skip


def main(capability, *parts):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", int(capability), 32),
        )
    )
    run = triton.JITFunction.run
    compiled = {}

    def compile_only(self, *arguments, warmup, **options):
        kernel = run(self, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    report = {}
    for part in parts:
        compiled.clear()
        PARTS[part](CudaBackend(torch.device("cpu"), torch.bfloat16, "triton"))
        report[part] = [
            {
                "name": kernel.name,
                "shared_bytes": kernel.metadata.shared,
                "cubin_bytes": len(kernel.asm["cubin"]),
                "tensor_cores": "mma" in kernel.asm["ptx"],
            }
            for kernel in compiled.values()
        ]
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
