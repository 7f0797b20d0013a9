"""int8 weights: the rounding, the kernels that read them, and `--quantize int8`."""

import itertools

import numpy as np
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from pagewarden_engine.backends.cpu import _kernels
from pagewarden_engine.backends.cpu.backend import CpuBackend, instruction_sets
from pagewarden_engine.checkpoint.weight import BLOCK
from pagewarden_engine.model.quantization import quantize
from tests.engine.backends.test_cpu_matmul import ROW_COUNTS, noise, one_span
from tests.support.checkpoints import REAL_MODEL
from tests.support.server import ServerProcess, refusal_to_start
from tests.support.weights import as_weight

each_instruction_set = pytest.mark.parametrize("instruction_set", instruction_sets())


def uneven(outputs, inputs, seed=1):
    """Groups differ widely in size, so that a wrong scale shows."""
    return noise(outputs, inputs, seed=seed) * noise(outputs, inputs, seed=seed + 9).mul(2).exp()


def int8(weight):
    return quantize(as_weight(weight))


def dequantized(weight):
    return torch.from_numpy(int8(weight).floats())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_a_weight_moves_by_half_a_step_at_most(dtype, size):
    weight = (uneven(1500, 3 * BLOCK) * size).to(dtype)
    errors = (dequantized(weight) - weight.float()).abs().view(-1, BLOCK).amax(1)
    steps = weight.float().abs().view(-1, BLOCK).amax(1) / 127
    assert (errors <= 0.503 * steps).all()


def test_zeros_stay_zero_and_broken_weights_stay_broken():
    weight = torch.tensor([[0, 0], [1, torch.nan], [1, -torch.inf]])
    [product] = CpuBackend(1).linear([int8(weight)], None)(np.ones((1, 2), np.float32))
    assert product[0] == 0
    assert not np.isfinite(product[1:]).any()


@each_instruction_set
@pytest.mark.parametrize("threads", [1, 3])
def test_any_batch_has_the_bits_of_lone_rows_times_dequantized_weights(instruction_set, threads):
    backend, plain = CpuBackend(threads, instruction_set), CpuBackend(1, instruction_set)
    for inputs, outputs in itertools.product([1, 32, 37, 48, 421], [1, 32, 103]):
        weight, up, bias = uneven(outputs, inputs), uneven(outputs, inputs, 2), noise(outputs)
        x = noise(max(ROW_COUNTS), inputs).numpy()
        for operation, reference in [
            (
                backend.linear([int8(weight)], bias.numpy()),
                plain.linear([as_weight(dequantized(weight))], bias.numpy()),
            ),
            (
                backend.gated_linear(int8(weight), int8(up)),
                plain.gated_linear(as_weight(dequantized(weight)), as_weight(dequantized(up))),
            ),
        ]:
            expected = np.concatenate([reference(row[None]) for row in x])
            for rows in ROW_COUNTS:
                assert operation(x[:rows]).tobytes() == expected[:rows].tobytes()


@each_instruction_set
def test_a_tied_embedding_is_read_from_the_quantized_head(instruction_set):
    backend, embedding = CpuBackend(2, instruction_set), uneven(77, 70)
    embed, _ = backend.vocabulary(int8(embedding), None)
    assert np.array_equal(embed(one_span(backend, range(77), [])), dequantized(embedding))


def test_a_weight_takes_little_over_a_byte():
    weight = int8(torch.ones(2**14, 2**11, dtype=torch.bfloat16))
    resident = psutil.Process().memory_info().rss
    _operations = CpuBackend(1).vocabulary(weight, None)
    assert psutil.Process().memory_info().rss - resident < 1.7 * weight.values.size


@pytest.mark.parametrize("scales", [None, np.ones((3, 1), np.int16), np.ones((2, 2), np.int16)])
def test_scales_of_the_wrong_shape_are_refused(scales):
    device, levels = _kernels.create_device(1, "portable"), np.ones((3, 33), np.int8)
    with pytest.raises(ValueError, match="scale"):
        _kernels.pack_int8(device, levels, scales, None, None, None)
    with pytest.raises(ValueError, match="scale"):
        _kernels.pack_int8(device, levels, np.ones((3, 2), np.int16), levels, scales, None)


def test_the_server_runs_the_dequantized_model():
    prompt = list(range(1000, 1020))
    with ServerProcess(REAL_MODEL, quantize="int8", threads=2, cache_pages=16) as server:
        client = server.ready().client
        question = [{"role": "user", "content": "What is the capital of France?"}]
        assert "Paris" in client.complete(chat=question, temperature=0).choices[0].text
        [choice] = client.complete(
            prompt_ids=prompt, max_tokens=32, ignore_eos=True, seed=1, logprobs=0
        ).choices
    served = torch.tensor([each.logprob for each in choice.logprobs])
    oracle = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    oracle.requires_grad_(False)

    def distance():
        logits = oracle(torch.tensor([prompt + choice.token_ids])).logits[0, len(prompt) - 1 : -1]
        return (served - logits.log_softmax(-1)[range(32), choice.token_ids]).abs().mean()

    from_original = distance()
    for weight in oracle.parameters():
        if weight.dim() == 2:
            weight.copy_(dequantized(weight))
    assert distance() < 0.005 < from_original < 0.1


def test_the_reference_back_end_refuses_to_quantize(tiny_model):
    flags = [f"--model={tiny_model}", "--device=cpu", "--attention=reference", "--quantize=int8"]
    assert "--quantize int8 cannot run with --attention reference" in refusal_to_start(*flags)
