"""Compiles what the launchers would launch, for a GPU that need not be here, and prints JSON.

Usage: python -m tests.gpu.compile_kernels CAPABILITY MODEL..., with TRITON_INTERPRET unset.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from pagewarden_engine.backends.cuda.backend import CudaBackend
from pagewarden_engine.backends.cuda.kernels.rows import add_norm, silu_gate
from pagewarden_engine.model.backend import AttentionSpec
from pagewarden_engine.model.rope import rotary_table
from pagewarden_engine.protocol.cache import CacheSpec
from tests.gpu.attention_cases import shuffled_layout

# Hidden size, intermediate size, heads, KV heads, head size, window.
MODELS = {
    "llama-3-8b": (4096, 14336, 32, 8, 128, None),
    "smollm2-135m": (576, 1536, 9, 3, 64, None),
    "widest-heads": (2560, 10240, 8, 4, 256, 1024),
}
# Batch sizes, table widths and lane counts of 1, of multiples of 16, and of neither.
STEPS = [[(0, 1)], [(3, 1), (0, 5)], [(230, 1)] * 16 + [(0, 16)], [(4095, 1)] * 3, [(7, 2)]]


def launch_everything(hidden, intermediate, heads, kv_heads, head_dim, window):
    def rows(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    backend = CudaBackend(torch.device("cpu"), torch.bfloat16, "triton")
    rotary = rotary_table(head_dim, 1e4, None, 16)
    attend = backend.attention(AttentionSpec(0, heads, kv_heads, head_dim, 0.1, rotary, window))
    backend.allocate_pool(CacheSpec(16, 1, kv_heads, head_dim), 1)
    for spans in STEPS:
        batch = backend.prepare(shuffled_layout(spans, 16))
        tokens = len(batch.tokens)
        for update in (None, rows(tokens, hidden)):
            add_norm(rows(tokens, hidden), update, rows(hidden).float(), 1e-5)
        silu_gate(rows(tokens, 2 * intermediate))
        for variant in (batch, misaligned(batch)):
            attend(rows(tokens, (heads + 2 * kv_heads) * head_dim), variant)


def misaligned(batch):
    names = ("positions", "slots", "query_starts", "key_lengths", "page_tables")
    moved = {}
    for name in names:
        tensor = getattr(batch, name)
        moved[name] = tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor)
    return replace(batch, **moved)


def main(capability, *models):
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
    for model in models:
        compiled.clear()
        launch_everything(*MODELS[model])
        report[model] = [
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
